#pragma once

#include <filesystem>

#include "solder/ir/graph.h"

namespace solder {

/// Reads an `.npz` file, an `.npy` file for the only input, or a folder of `NAME.npy` or ONNX
/// `input_K.pb` files. A `.pb` tensor with no name is the Kth of `graph`'s inputs that have no
/// default.
Tensors load_inputs(const std::filesystem::path& path, const Graph& graph);

/// Floats convert to other floats, and integers to other integers.
bool converts(DType from, DType to);
/// In the type of `input`, if it converts to that. Throws if an element does not fit.
Tensor convert_for(const Value& input, const Tensor& tensor);
/// A note for each that would be converted.
std::vector<std::string> conversion_notes(const Tensors& inputs, const Graph& graph);
/// Converts each, and returns those notes.
std::vector<std::string> convert_inputs(Tensors& inputs, const Graph& graph);

/// Writes an `.npz` file, or to any other name a folder of `output_K.pb` in `graph`'s order.
void save_outputs(const Tensors& outputs, const std::filesystem::path& path, const Graph& graph);

}  // namespace solder
