#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

#include "solder/ir/graph.h"

namespace solder {

/// Reads ONNX, binary or text, whatever the file's name. An opset below 13 is converted to 13.
/// What Solder does not understand is carried, to be saved as it was.
Graph load_model(const std::filesystem::path& path, const Registry& registry = default_registry());
/// Reads ONNX's text syntax.
Graph parse_model(std::string_view text, const Registry& registry = default_registry());

/// Reads the bytes of an `.onnx` file. If it has external data, `weights` is its one data file.
/// The graph keeps neither buffer.
Graph deserialize_model(std::string_view bytes, std::string_view weights = {},
                        const Registry& registry = default_registry());
/// The model with other sizes declared for these inputs, where -1 is a dynamic axis. Every later
/// type is inferred anew. Throws if a rank differs, or a node cannot take the sizes.
Graph with_input_sizes(const Graph& graph, const std::map<std::string, Ints, std::less<>>& sizes);

/// Writes ordinary ONNX, as text if the name ends in `.onnxtxt`. The file appears whole or not at
/// all. With external data, and always above 2 GB, large tensors go to `<path>.data`, or to
/// `<path>.1.data` and so on if that is a file which something else may need.
void save_model(const Graph& graph, const std::filesystem::path& path);
/// The bytes of an `.onnx` file with its weights inside. Throws above 2 GB.
std::string serialize_model(const Graph& graph);
/// ONNX's text syntax, which `parse_model` reads back exactly. Throws where that is not possible.
std::string print_model(const Graph& graph);

/// What the file's metadata says of it under that key. Empty if nothing.
std::string metadata_of(const Value& value, std::string_view key);
std::string metadata_of(const Node& node, std::string_view key);
std::string metadata_of(const Graph& graph, std::string_view key);
void set_metadata(Graph& graph, Value* value, const std::string& key, std::string text);
void set_metadata(Graph& graph, const std::string& key, std::string text);
/// The program that the file names as its maker, such as "pytorch".
std::string producer_of(const Graph& graph);

/// Reads a serialized TensorProto: its name, which may be empty, and its value.
std::pair<std::string, Tensor> load_tensor(const std::filesystem::path& path);
std::string serialize_tensor(const std::string& name, const Tensor& tensor);

/// The newest standard opset that Solder reads and writes.
int newest_opset();
/// The version of the ONNX library in use.
std::string onnx_version();

}  // namespace solder
