#pragma once

#include "solder/ir/graph.h"

namespace solder {

/// Who is to run the file.
enum class Target : uint8_t {
  solder,  ///< Any runtime that takes model-local functions. Fused ops stay whole.
  onnx,    ///< Standard ops only, and no functions.
  ort,     ///< Also ONNX Runtime's own ops, where their limits hold for every input.
};

/// Throws, listing the names, if there is no such target.
Target target_named(std::string_view name);

/// Spells the graph for that target, as the last step before saving. `opset` raises the graph's;
/// with 0 it stays, unless the target needs a later one. Throws if the target cannot run a node.
void retarget(Graph& graph, Target target, int opset = 0);

}  // namespace solder
