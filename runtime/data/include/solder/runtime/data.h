#pragma once

#include <filesystem>

#include "solder/ir/graph.h"

namespace solder {

/// Sizes for inputs, by name.
using InputSizes = std::map<std::string, Ints, std::less<>>;

/// Makes those inputs' sizes static, and with them every other axis of the same name.
void pin_shapes(Graph& graph, const InputSizes& sizes);

/// Examples of uneven length lie end to end in their array. This names the array beside it, which
/// has each one's length.
inline std::string lengths_of(const std::string& name) { return name + ".lengths"; }

/// Reads an `.npz`, `.npy`, `.safetensors`, `.jsonl` or ONNX `.pb` file, or a folder of `NAME.npy`
/// or `input_K.pb` files. Of `graph`'s inputs that have no default, an `input_K.pb` with no name is
/// the Kth, and any other array with no name is the only one. Arrays that are no input, such as
/// labels, are there too; one that holds no numbers is a tensor with no type.
Tensors load_inputs(const std::filesystem::path& path, const Graph& graph);
/// Removes the arrays that are no input, nor the lengths of one, with a note for each. Throws if
/// one may have been meant for an input that was not given.
std::vector<std::string> drop_spare_arrays(Tensors& arrays, const Graph& graph);

/// Floats convert to other floats, and integers to other integers and to floats.
bool converts(DType from, DType to);
/// In the type of `input`, if it converts to that. Throws if a float overflows, or an integer
/// would change.
Tensor convert_for(const Value& input, const Tensor& tensor);
/// A note for each that would be converted.
std::vector<std::string> conversion_notes(const Tensors& inputs, const Graph& graph);
/// Converts each, and returns those notes.
std::vector<std::string> convert_inputs(Tensors& inputs, const Graph& graph);

/// Whether its name says so.
bool is_safetensors(const std::filesystem::path& path);
/// The file is mapped.
Tensors load_safetensors(const std::filesystem::path& path);
/// A new file is no more open than `sources` are.
void save_safetensors(const Tensors& tensors, const std::filesystem::path& path,
                      const std::vector<std::string>& sources = {});

/// Writes an `.npz` file, or to any other name a folder of `output_K.pb` in `graph`'s order. Any
/// further ones that the folder holds are removed.
void save_outputs(const Tensors& outputs, const std::filesystem::path& path, const Graph& graph);

}  // namespace solder
