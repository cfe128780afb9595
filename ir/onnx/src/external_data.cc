// Weights on their way from and to files beside the model.
#include <charconv>
#include <set>

#include "proto.h"
#include "solder/ir/file.h"
#include "solder/ir/limits.h"
#include "solder/ir/text.h"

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

using Files = std::map<fs::path, MappedFile>;

struct Extent {
  const MappedFile& file;
  size_t offset, count;
};

Extent locate(const onnx::TensorProto& tensor, const DataOpener& open, Files& files) {
  fs::path location;
  uint64_t offset = 0;
  std::optional<uint64_t> length;
  for (const auto& entry : tensor.external_data()) {
    if (entry.key() == "location") location = fs::path(entry.value()).lexically_normal();
    if (entry.key() == "offset") offset = parse_count(entry);
    if (entry.key() == "length") length = parse_count(entry);
  }
  if (location.native().find('\0') != std::string::npos)
    fail("its data file's name has a zero byte");
  if (location.empty() || location.is_absolute() || *location.begin() == "..") {
    fail("its data file '{}' is not inside the model's folder", location.string());
  }
  try {
    if (!files.contains(location)) files[location] = open(location);
  } catch (const Error& error) {
    fail("cannot read its data file {}", error.what());
  }
  // Weights may start with any bytes, but are never such a text.
  if (const std::string_view bytes(files[location].bytes.get(), files[location].size);
      is_text(bytes.substr(0, kHeadBytes))) {
    try {
      refuse_lookalikes(bytes);
    } catch (const Error& error) {
      fail("its data file {}: {}", location.string(), error.what());
    }
  }
  const uint64_t size = files[location].size;
  const Ints sizes(tensor.dims().begin(), tensor.dims().end());
  const uint64_t count =
      length ? *length : byte_size(static_cast<DType>(tensor.data_type()), sizes);
  if (offset > size || count > size - offset) {
    fail("its data file {} is too short: it has {} bytes, and the tensor takes {} from byte {}",
         location.string(), size, count, offset);
  }
  return {files[location], offset, count};
}

}  // namespace

ExternalData open_external_data(onnx::ModelProto& model, const DataOpener& open) {
  constexpr size_t kSmallestMapped = 4096;
  std::set<const onnx::TensorProto*> detachable;
  for (const auto& tensor : model.graph().initializer()) {
    if (model.training_info().empty()) detachable.insert(&tensor);
  }
  ExternalData data;
  Files files;
  size_t copied = 0;  // Many tensors may name the same bytes.
  for_each_tensor(model, [&](onnx::TensorProto& tensor) {
    if (tensor.data_location() != onnx::TensorProto::EXTERNAL) return;
    data.is_used = true;
    tensor.clear_data_location();
    try {
      const auto [file, offset, count] = locate(tensor, open, files);
      const auto dtype = static_cast<DType>(tensor.data_type());
      const bool is_aligned = is_plain(tensor) && offset * 8 % bits(dtype) == 0;
      if (count >= kSmallestMapped && is_aligned && detachable.contains(&tensor)) {
        data.mapped[tensor.name()] = Tensor(dtype, {tensor.dims().begin(), tensor.dims().end()},
                                            {file.bytes, file.bytes.get() + offset}, count);
      } else {
        limits::require_memory(copied += count);
        tensor.set_raw_data(std::string_view(file.bytes.get() + offset, count));
        file.forget(offset, count);
      }
    } catch (const Error& error) {
      fail("tensor '{}': {}", tensor.name(), error.what());
    }
    tensor.clear_external_data();
  });
  return data;
}

std::vector<std::string*> data_locations(onnx::ModelProto& model) {
  std::vector<std::string*> locations;
  for_each_tensor(model, [&](onnx::TensorProto& tensor) {
    for (auto& entry : *tensor.mutable_external_data()) {
      if (entry.key() == "location") locations.push_back(entry.mutable_value());
    }
  });
  return locations;
}

void write_external_data(onnx::ModelProto& model, const Detached& weights,
                         const std::string& location, const Sink& write) {
  constexpr size_t kAlignment = 64;
  size_t offset = 0;
  for (onnx::TensorProto& tensor : *model.mutable_graph()->mutable_initializer()) {
    const auto weight = weights.find(tensor.name());
    if (weight == weights.end()) continue;
    const size_t length = weight->second.byte_size();
    const size_t padding = (kAlignment - offset % kAlignment) % kAlignment;
    write(std::string(padding, '\0'));
    write(weight->second.bytes());
    offset += padding;
    for (const auto& [key, value] :
         {std::pair("location", location), std::pair("offset", std::to_string(offset)),
          std::pair("length", std::to_string(length))}) {
      auto& entry = *tensor.add_external_data();
      entry.set_key(key);
      entry.set_value(value);
    }
    tensor.set_data_location(onnx::TensorProto::EXTERNAL);
    offset += length;
  }
}

}  // namespace solder::proto
