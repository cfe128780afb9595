// The safetensors format: the length of a JSON header, the header, and then the elements.
#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "solder/ir/error.h"
#include "solder/ir/file.h"
#include "solder/runtime/data.h"

namespace solder {
namespace {

using TypeName = std::pair<DType, std::string_view>;
constexpr TypeName kSafetensorsTypes[] = {
    {DType::float64, "F64"},        {DType::float32, "F32"},  {DType::float16, "F16"},
    {DType::bfloat16, "BF16"},      {DType::int64, "I64"},    {DType::int32, "I32"},
    {DType::int16, "I16"},          {DType::int8, "I8"},      {DType::uint64, "U64"},
    {DType::uint32, "U32"},         {DType::uint16, "U16"},   {DType::uint8, "U8"},
    {DType::float8e4m3, "F8_E4M3"}, {DType::boolean, "BOOL"}, {DType::float8e5m2, "F8_E5M2"}};
constexpr const char* kMetadataKey = "__metadata__";
using HeaderLength = uint64_t;

/// The file's elements begin at `start`.
Tensor tensor_in(const MappedFile& file, size_t start, const std::string& name,
                 const nlohmann::json& entry) {
  const std::string type_name = entry.at("dtype");
  const auto* type = std::ranges::find(kSafetensorsTypes, type_name, &TypeName::second);
  if (type == std::end(kSafetensorsTypes))
    fail("tensor '{}' is of type {}, which Solder lacks", name, type_name);
  const Ints sizes = entry.at("shape");
  const auto [first, end] = entry.at("data_offsets").get<std::pair<size_t, size_t>>();
  if (end > file.size - start) fail("it is cut short: tensor '{}' lies past its end", name);
  if (first > end || end - first != byte_size(type->first, sizes))
    fail("the bytes of tensor '{}' do not fit its sizes, {}", name, list_text(sizes));
  char* bytes = file.bytes.get() + start + first;
  if ((start + first) % byte_size(type->first, {}) != 0)
    return {type->first, sizes, std::string(bytes, end - first)};
  return {type->first, sizes, {file.bytes, bytes}, end - first};
}

Tensors tensors_in(const MappedFile& file) {
  const std::string_view bytes(file.bytes.get(), file.size);
  HeaderLength length = 0;
  if (bytes.size() <= sizeof length || bytes[sizeof length] != '{') {
    refuse_lookalikes(bytes);
    fail("it is no safetensors file");
  }
  std::memcpy(&length, bytes.data(), sizeof length);
  if (length > bytes.size() - sizeof length) fail("it is cut short, within its header");
  const auto header = nlohmann::json::parse(bytes.substr(sizeof length, length));
  Tensors tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name != kMetadataKey) tensors[name] = tensor_in(file, sizeof length + length, name, entry);
  }
  return tensors;
}

}  // namespace

bool is_safetensors(const std::filesystem::path& path) {
  return has_extension(path, ".safetensors");
}

Tensors load_safetensors(const std::filesystem::path& path) {
  const MappedFile file = MappedFile::open(path);
  try {
    return tensors_in(file);
  } catch (const nlohmann::json::exception& error) {
    fail("{}: its header is damaged: {}", path.string(), error.what());
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

void save_safetensors(const Tensors& tensors, const std::filesystem::path& path,
                      const std::vector<std::string>& sources) {
  // With the widest types first, each tensor is aligned.
  std::vector<std::pair<std::string, Tensor>> ordered(tensors.begin(), tensors.end());
  std::ranges::stable_sort(ordered, std::greater(),
                           [](const auto& named) { return bits(named.second.dtype()); });
  nlohmann::json header = {{kMetadataKey, {{"format", "pt"}}}};
  size_t end = 0;
  for (const auto& [name, tensor] : ordered) {
    const auto* type = std::ranges::find(kSafetensorsTypes, tensor.dtype(), &TypeName::first);
    if (type == std::end(kSafetensorsTypes))
      fail("'{}' is {}, which a safetensors file cannot hold", name, tensor.dtype());
    const size_t first = std::exchange(end, end + tensor.byte_size());
    header[name] = {
        {"dtype", type->second}, {"shape", tensor.sizes()}, {"data_offsets", {first, end}}};
  }
  std::string text = header.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  text.append(-text.size() % sizeof(HeaderLength), ' ');
  const HeaderLength length = text.size();
  PendingFile file(path, sources);
  file.write({reinterpret_cast<const char*>(&length), sizeof length});
  file.write(text);
  for (const auto& [name, tensor] : ordered) file.write(tensor.bytes());
  file.commit();
}

}  // namespace solder
