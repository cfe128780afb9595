#include "solder/runtime/data.h"

#include <charconv>

#include "numpy.h"
#include "solder/ir/file.h"
#include "solder/ir/io.h"

namespace solder {
namespace fs = std::filesystem;
namespace {

template <class Parse>
auto parse_file(const fs::path& path, Parse parse) {
  const std::string bytes = read_file(path);
  try {
    if (bytes.empty()) fail("the file is empty");
    return parse(bytes);
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

std::string name_by_position(const fs::path& file, const Graph& graph) {
  const std::string digits = file.stem().string().substr(std::string_view("input_").size());
  size_t position = SIZE_MAX;
  std::from_chars(digits.data(), digits.data() + digits.size(), position);
  for (const Value* input : graph.inputs()) {
    if (!input->stored() && position-- == 0) return input->name();
  }
  fail("{}: the tensor has no name, and the model no input at that position", file.string());
}

}  // namespace

Tensors load_inputs(const fs::path& path, const Graph& graph) {
  for (const Value* input : graph.inputs()) {
    if (bits(input->dtype()) == 0)
      fail("input {} is not a tensor of numbers, which is not supported", *input);
  }
  std::error_code error;
  if (!fs::is_directory(path, error)) return parse_file(path, parse_npz);
  Tensors tensors;
  for (const fs::path& file : fs::directory_iterator(path, error)) {
    std::pair<std::string, Tensor> named;
    if (file.extension() == ".npy") {
      named = {file.stem(), parse_file(file, parse_npy)};
    } else if (file.extension() == ".pb" && file.stem().string().starts_with("input_")) {
      named = load_tensor(file);
      if (named.first.empty()) named.first = name_by_position(file, graph);
    } else {
      continue;
    }
    if (!tensors.insert(named).second)
      fail("{} holds input '{}' twice", path.string(), named.first);
  }
  if (error) fail("cannot read {}: {}", path.string(), error.message());
  return tensors;
}

void save_outputs(const Tensors& outputs, const fs::path& path, const Graph& graph) {
  if (path.extension() == ".npz") return write_file(path, serialize_npz(outputs));
  std::error_code error;
  fs::create_directories(path, error);
  if (error) fail("cannot create the folder {}: {}", path.string(), error.message());
  size_t count = 0;
  for (const auto& output : graph.outputs()) {
    if (!output.listed) continue;
    write_file(path / str("output_{}.pb", count++),
               serialize_tensor(output.name, outputs.at(output.name)));
  }
}

}  // namespace solder
