#include "solder/runtime/data.h"

#include <charconv>
#include <cmath>

#include "numpy.h"
#include "solder/ir/file.h"
#include "solder/ir/io.h"
#include "solder/ir/limits.h"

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

/// A large array stays in its file, if it is laid out as a tensor is.
Tensor load_npy(const fs::path& path) {
  constexpr size_t kSmallestMapped = 1 << 20;
  std::error_code none;
  if (!fs::is_regular_file(path, none) || fs::file_size(path, none) < kSmallestMapped)
    return parse_file(path, parse_npy);
  const MappedFile file = MappedFile::open(path);
  try {
    const std::string_view bytes(file.bytes.get(), file.size);
    const NpyHeader header = NpyHeader::parse(bytes);
    if (header.is_big_endian || header.is_fortran || header.offset % sizeof(double) != 0) {
      limits::require_memory(file.size);
      return parse_npy(bytes);
    }
    return {header.dtype,
            header.sizes,
            {file.bytes, file.bytes.get() + header.offset},
            file.size - header.offset};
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

std::string only_input(const Graph& graph) {
  std::vector<std::string> names;
  for (const Value* input : graph.inputs()) {
    if (!input->stored()) names.push_back(input->name());
  }
  if (names.size() != 1)
    fail("it is one array, and the model takes {}; name them with numpy.savez",
         names.empty() ? "none" : join(names));
  return names[0];
}

}  // namespace

Tensors load_inputs(const fs::path& path, const Graph& graph) {
  for (const Value* input : graph.inputs()) {
    if (bits(input->dtype()) == 0)
      fail("input {} is not a tensor of numbers, which is not supported", *input);
  }
  std::error_code error;
  if (has_extension(path, ".npy") && fs::is_regular_file(path, error))
    return {{only_input(graph), load_npy(path)}};
  if (!fs::is_directory(path, error)) {
    return parse_file(path, [&](std::string_view bytes) {
      return bytes.starts_with("\x93NUMPY") ? Tensors{{only_input(graph), parse_npy(bytes)}}
                                            : parse_npz(bytes);
    });
  }
  Tensors tensors;
  for (const fs::path& file : fs::directory_iterator(path, error)) {
    std::pair<std::string, Tensor> named;
    if (file.filename().string().starts_with("._")) continue;  // macOS leaves these in archives.
    if (has_extension(file, ".npy")) {
      named = {file.stem(), load_npy(file)};
    } else if (has_extension(file, ".pb") && file.stem().string().starts_with("input_")) {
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

bool converts(DType from, DType to) {
  const auto is_integer = [](DType dtype) { return is_integral(dtype) && dtype != DType::boolean; };
  return from != to && ((is_float(from) && is_float(to)) || (is_integer(from) && is_integer(to)));
}

Tensor convert_for(const Value& input, const Tensor& tensor) {
  if (!converts(tensor.dtype(), input.dtype())) return tensor;
  Tensor result(input.dtype(), tensor.sizes());
  for (int64_t i = 0, count = tensor.size(); i < count; ++i) {
    const double number = tensor.at(i);
    if (is_float(input.dtype())) {
      result.set(i, number);
      if (std::isfinite(result.at(i)) == std::isfinite(number)) continue;
    } else {
      write_element(result.mutable_data(), result.dtype(), i, tensor.int_at(i));
      if (result.at(i) == number) continue;
    }
    fail("input {} is {}, which cannot hold the {} that it was given", input, input.dtype(),
         number);
  }
  return result;
}

std::vector<std::string> conversion_notes(const Tensors& inputs, const Graph& graph) {
  std::vector<std::string> notes;
  for (const Value* input : graph.inputs()) {
    const auto given = inputs.find(input->name());
    if (given != inputs.end() && converts(given->second.dtype(), input->dtype()))
      notes.push_back(
          str("converted input {} from {} to {}", *input, given->second.dtype(), input->dtype()));
  }
  return notes;
}

std::vector<std::string> convert_inputs(Tensors& inputs, const Graph& graph) {
  std::vector<std::string> notes = conversion_notes(inputs, graph);
  for (const Value* input : graph.inputs()) {
    const auto given = inputs.find(input->name());
    if (given != inputs.end()) given->second = convert_for(*input, given->second);
  }
  return notes;
}

void save_outputs(const Tensors& outputs, const fs::path& path, const Graph& graph) {
  if (has_extension(path, ".npz")) return write_file(path, serialize_npz(outputs));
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
