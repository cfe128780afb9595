#pragma once

#include <filesystem>

#include "solder/ir/graph.h"

namespace solder {

/// Reads an `.npz` file, or a folder of `NAME.npy` or ONNX `input_K.pb` files. A `.pb` tensor with
/// no name is the Kth of `graph`'s inputs that have no default.
Tensors load_inputs(const std::filesystem::path& path, const Graph& graph);

/// Writes an `.npz` file, or to any other name a folder of `output_K.pb` in `graph`'s order.
void save_outputs(const Tensors& outputs, const std::filesystem::path& path, const Graph& graph);

}  // namespace solder
