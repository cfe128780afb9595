#include "solder/runtime/data.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>

#include "json_examples.h"
#include "numpy.h"
#include "solder/ir/file.h"
#include "solder/ir/io.h"
#include "solder/ir/limits.h"

namespace solder {
namespace fs = std::filesystem;
namespace {

/// Puts the file's name before any error.
template <class Action>
auto about_file(const fs::path& path, Action action) {
  try {
    return action();
  } catch (const NotNumbers& error) {
    throw NotNumbers(str("{}: {}", path.string(), error.what()));
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

template <class Parse>
auto parse_file(const fs::path& path, Parse parse) {
  const std::string bytes = read_file(path);
  return about_file(path, [&] {
    if (bytes.empty()) fail("the file is empty");
    return parse(bytes);
  });
}

/// A large array stays in its file, if it is laid out as a tensor is.
Tensor load_npy(const fs::path& path) {
  constexpr size_t kSmallestMapped = 1 << 20;
  std::error_code none;
  if (!fs::is_regular_file(path, none) || fs::file_size(path, none) < kSmallestMapped)
    return parse_file(path, parse_npy);
  const MappedFile file = MappedFile::open(path);
  return about_file(path, [&]() -> Tensor {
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
  });
}

/// What `numpy.savez` calls the first array that it is given no name for.
constexpr const char* kUnnamed = "arr_0";

/// The K of a file named `<prefix>K.pb`.
std::optional<size_t> position_of(const fs::path& file, std::string_view prefix) {
  const std::string stem = file.stem();
  if (!has_extension(file, ".pb") || !stem.starts_with(prefix)) return std::nullopt;
  size_t position = 0;
  const char* last = stem.data() + stem.size();
  const auto [end, error] = std::from_chars(stem.data() + prefix.size(), last, position);
  return error == std::errc() && end == last ? std::optional(position) : std::nullopt;
}

const Value* find_input(const Graph& graph, std::string_view name) {
  const auto found = std::ranges::find(graph.inputs(), name, &Value::name);
  return found == graph.inputs().end() ? nullptr : *found;
}

std::vector<std::string> needed_inputs(const Graph& graph) {
  std::vector<std::string> names;
  for (const Value* input : graph.inputs()) {
    if (!input->stored()) names.push_back(input->name());
  }
  return names;
}

std::string only_input(const Graph& graph) {
  const std::vector<std::string> names = needed_inputs(graph);
  if (names.size() != 1)
    fail("it is one array, and the model takes {}; name them with numpy.savez",
         names.empty() ? "none" : join(names));
  return names[0];
}

std::pair<std::string, Tensor> load_pb(const fs::path& file, const Graph& graph) {
  auto [name, tensor] = load_tensor(file);
  if (!name.empty()) return {name, tensor};
  const std::vector<std::string> names = needed_inputs(graph);
  const std::optional<size_t> position = position_of(file, "input_");
  if (position ? *position >= names.size() : names.size() != 1)
    fail("{}: the tensor has no name, and the model takes {}", file.string(),
         names.empty() ? "none" : join(names));
  return {names[position.value_or(0)], tensor};
}

Tensors load_folder(const fs::path& path, const Graph& graph) {
  Tensors tensors;
  std::error_code error;
  for (const fs::path& file : fs::directory_iterator(path, error)) {
    std::pair<std::string, Tensor> named;
    if (file.filename().string().starts_with("._")) continue;  // macOS leaves these in archives.
    if (has_extension(file, ".npy")) {
      named.first = file.stem();
      try {
        named.second = load_npy(file);
      } catch (const NotNumbers&) {
        if (find_input(graph, named.first)) throw;
      }
    } else if (has_extension(file, ".pb") && file.stem().string().starts_with("input_")) {
      named = load_pb(file, graph);
    } else {
      continue;
    }
    if (!tensors.insert(named).second)
      fail("{} holds input '{}' twice", path.string(), named.first);
  }
  if (error) fail("cannot read {}: {}", path.string(), error.message());
  return tensors;
}

Tensors load_file(const fs::path& path, const Graph& graph) {
  std::error_code none;
  if (has_extension(path, ".pb")) return {load_pb(path, graph)};
  if (is_safetensors(path)) return load_safetensors(path);
  if (has_extension(path, ".jsonl") || has_extension(path, ".json"))
    return parse_file(path,
                      [&](std::string_view text) { return parse_json_examples(text, graph); });
  if (has_extension(path, ".npy") && fs::is_regular_file(path, none))
    return {{only_input(graph), load_npy(path)}};
  return parse_file(path, [&](std::string_view bytes) -> Tensors {
    if (bytes.starts_with("\x93NUMPY")) return {{only_input(graph), parse_npy(bytes)}};
    return parse_npz(bytes, [&](const std::string& name) {
      return name != kUnnamed && !find_input(graph, name);
    });
  });
}

/// Whether the two differ only in case, and by one slip of the fingers.
bool is_misspelling(std::string_view name, std::string_view right) {
  const auto lower = [](char c) { return c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c; };
  const size_t most_slips = std::min<size_t>(2, right.size() / 4);
  // What lies between their common start and their common end.
  while (!name.empty() && !right.empty() && lower(name.front()) == lower(right.front())) {
    name.remove_prefix(1);
    right.remove_prefix(1);
  }
  while (!name.empty() && !right.empty() && lower(name.back()) == lower(right.back())) {
    name.remove_suffix(1);
    right.remove_suffix(1);
  }
  const bool is_swap =
      name.size() == 2 && right.size() == 2 && name[0] == right[1] && name[1] == right[0];
  return is_swap || std::max(name.size(), right.size()) <= most_slips;
}

bool is_integer(DType dtype) { return is_integral(dtype) && dtype != DType::boolean; }

/// Unlike a double, this holds every 64-bit integer.
long double exact_element(const Tensor& tensor, int64_t index) {
  static_assert(std::numeric_limits<long double>::digits >= 64);
  if (is_float(tensor.dtype())) return tensor.at(index);
  if (tensor.dtype() == DType::uint64) return static_cast<uint64_t>(tensor.int_at(index));
  return tensor.int_at(index);
}

std::string output_file(size_t position) { return str("output_{}.pb", position); }

bool is_tensor_file(const fs::path& file) {
  std::error_code none;
  try {
    return fs::is_regular_file(file, none) && !load_tensor(file).first.empty();
  } catch (const Error&) {
    return false;
  }
}

/// Removes each `output_K.pb` from K = `first` on, unless it is no named tensor, so not ours.
void remove_outputs_from(const fs::path& folder, size_t first) {
  std::vector<fs::path> stale;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::optional<size_t> position = position_of(entry, "output_");
    if (position && *position >= first && entry.path().filename() == output_file(*position) &&
        is_tensor_file(entry))
      stale.push_back(entry);
  }
  if (error) fail("cannot read {}: {}", folder.string(), error.message());
  for (const fs::path& file : stale) {
    fs::remove(file, error);
    if (error) fail("cannot remove {}, of an earlier run: {}", file.string(), error.message());
  }
}

}  // namespace

Tensors load_inputs(const fs::path& path, const Graph& graph) {
  for (const Value* input : graph.inputs()) {
    if (bits(input->dtype()) == 0)
      fail("input {} is not a tensor of numbers, which is not supported", *input);
  }
  std::error_code none;
  Tensors arrays = fs::is_directory(path, none) ? load_folder(path, graph) : load_file(path, graph);
  const std::vector<std::string> needed = needed_inputs(graph);
  if (arrays.contains(kUnnamed) && !arrays.contains("arr_1") && !find_input(graph, kUnnamed) &&
      needed.size() == 1 && !arrays.contains(needed[0]))
    arrays[needed[0]] = arrays.extract(kUnnamed).mapped();
  return arrays;
}

std::vector<std::string> drop_spare_arrays(Tensors& arrays, const Graph& graph) {
  std::vector<std::string> spare;
  for (const auto& [name, array] : arrays) {
    const auto is_of = [&](const Value* input) { return name == lengths_of(input->name()); };
    if (!find_input(graph, name) && std::ranges::none_of(graph.inputs(), is_of)) {
      spare.push_back(name);
    } else if (array.dtype() == DType::undefined) {
      fail("array '{}' must hold plain numbers", name);
    }
  }
  if (spare.empty()) return {};
  for (const Value* input : graph.inputs()) {
    if (arrays.contains(input->name())) continue;
    const auto meant = std::ranges::find_if(
        spare, [&](const std::string& name) { return is_misspelling(name, input->name()); });
    if (meant != spare.end())
      fail("input {} was not given, and the model has no input '{}'", *input, *meant);
    if (!input->stored())
      fail("input {} was not given, and the model has no input '{}'{}", *input,
           join(spare, "' or '"),
           arrays.contains(kUnnamed)
               ? str("; name each array, as in numpy.savez(file, {}=array)", input->name())
               : "");
  }
  std::vector<std::string> notes;
  for (const std::string& name : spare) {
    arrays.erase(name);
    notes.push_back(str("ignored array '{}', which is no input of the model", name));
  }
  return notes;
}

bool converts(DType from, DType to) {
  return from != to &&
         (is_float(to) ? is_float(from) || is_integer(from) : is_integer(to) && is_integer(from));
}

Tensor convert_for(const Value& input, const Tensor& tensor) {
  if (!converts(tensor.dtype(), input.dtype())) return tensor;
  Tensor result(input.dtype(), tensor.sizes());
  for (int64_t i = 0, count = tensor.size(); i < count; ++i) {
    if (is_float(tensor.dtype())) {
      result.set(i, tensor.at(i));
      if (std::isfinite(result.at(i)) != std::isfinite(tensor.at(i)))
        fail("input {} is {}, which cannot hold the {} that it was given", input, input.dtype(),
             tensor.at(i));
      continue;
    }
    if (is_float(input.dtype())) {
      result.set(i, tensor.at(i));
    } else {
      write_element(result.mutable_data(), result.dtype(), i, tensor.int_at(i));
    }
    if (exact_element(result, i) != exact_element(tensor, i))
      fail("input {} is {}, which cannot hold the integer {:.0f} that it was given", input,
           input.dtype(), exact_element(tensor, i));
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
  if (has_extension(path, ".npz")) {
    PendingFile file(path);
    write_npz(file, outputs);
    return file.commit();
  }
  std::error_code error;
  fs::create_directories(path, error);
  if (error) fail("cannot create the folder {}: {}", path.string(), error.message());
  remove_outputs_from(path, std::ranges::count_if(graph.outputs(), &Graph::Output::listed));
  size_t count = 0;
  for (const auto& output : graph.outputs()) {
    if (!output.listed) continue;
    write_file(path / output_file(count++), serialize_tensor(output.name, outputs.at(output.name)));
  }
}

}  // namespace solder
