// Tensors that are stored in files beside the model.
#include <charconv>
#include <fstream>

#include "proto/proto.h"

namespace solder::proto {
namespace fs = std::filesystem;
namespace {

uint64_t parse_count(const onnx::StringStringEntryProto& entry) {
  const std::string& text = entry.value();
  uint64_t count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  if (error != std::errc() || end != text.data() + text.size()) {
    fail("its {} '{}' is not a number of bytes", entry.key(), text);
  }
  return count;
}

std::string read_external(const onnx::TensorProto& tensor, const fs::path& folder) {
  fs::path location;
  uint64_t offset = 0;
  std::optional<uint64_t> length;
  for (const auto& entry : tensor.external_data()) {
    if (entry.key() == "location") location = fs::path(entry.value()).lexically_normal();
    if (entry.key() == "offset") offset = parse_count(entry);
    if (entry.key() == "length") length = parse_count(entry);
  }
  if (location.empty() || location.is_absolute() || *location.begin() == "..") {
    fail("its data file '{}' is not inside the model's folder", location.string());
  }
  const fs::path path = folder / location;
  std::error_code error;
  const uint64_t size = fs::file_size(path, error);
  if (error) fail("cannot read its data file {}: {}", path.string(), error.message());
  const Ints sizes(tensor.dims().begin(), tensor.dims().end());
  const uint64_t count =
      length ? *length : byte_size(static_cast<DType>(tensor.data_type()), sizes);
  if (offset > size || count > size - offset) {
    fail("its data file {} is too short: it has {} bytes", path.string(), size);
  }
  std::string bytes(count, '\0');
  std::ifstream file(path, std::ios::binary);
  file.seekg(static_cast<std::streamoff>(offset)).read(bytes.data(), std::ssize(bytes));
  if (!file) fail("cannot read its data file {}", path.string());
  return bytes;
}

}  // namespace

bool embed_external_data(onnx::ModelProto& model, const fs::path& folder) {
  bool any = false;
  for_each_tensor(model, [&](onnx::TensorProto& tensor) {
    if (tensor.data_location() != onnx::TensorProto::EXTERNAL) return;
    try {
      tensor.set_raw_data(read_external(tensor, folder));
    } catch (const Error& error) {
      fail("tensor '{}': {}", tensor.name(), error.what());
    }
    tensor.clear_external_data();
    tensor.clear_data_location();
    any = true;
  });
  return any;
}

void extract_external_data(onnx::ModelProto& model, const std::string& location,
                           const std::function<void(std::string_view)>& write) {
  constexpr size_t kSmallest = 1024;  // Shape inference must be able to read small tensors.
  constexpr size_t kAlignment = 64;
  size_t offset = 0;
  for (onnx::TensorProto& tensor : *model.mutable_graph()->mutable_initializer()) {
    const size_t length = tensor.raw_data().size();
    if (length < kSmallest) continue;
    const size_t padding = (kAlignment - offset % kAlignment) % kAlignment;
    write(std::string(padding, '\0'));
    write(tensor.raw_data());
    offset += padding;
    for (const auto& [key, value] :
         {std::pair("location", location), std::pair("offset", std::to_string(offset)),
          std::pair("length", std::to_string(length))}) {
      auto& entry = *tensor.add_external_data();
      entry.set_key(key);
      entry.set_value(value);
    }
    tensor.set_data_location(onnx::TensorProto::EXTERNAL);
    tensor.clear_raw_data();
    offset += length;
  }
}

}  // namespace solder::proto
