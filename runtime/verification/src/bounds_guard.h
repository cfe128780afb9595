#pragma once

#include "runner.h"

namespace solder {

/// ONNX Runtime does not check some ops' indices and lengths. On a wrong one it reads other memory,
/// or never ends. So Solder runs the model as far as those ops first.
class BoundsGuard {
 public:
  BoundsGuard(const Graph& graph, uint64_t seed);

  /// Why ONNX Runtime must not get these inputs. Empty if it may.
  std::string objection_to(const Tensors& inputs) const;

 private:
  std::unique_ptr<Runner> probe_;  // Null if the model has no such op.
};

}  // namespace solder
