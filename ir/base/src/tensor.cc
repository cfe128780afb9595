#include "solder/ir/tensor.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "solder/ir/error.h"
#include "solder/ir/limits.h"
#include "solder/ir/small_types.h"

namespace solder {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are kept as files store them");

struct Layout {
  const char* name;
  int bits;
};

constexpr auto kLayouts = std::to_array<Layout>({
    {"undefined", 0},      {"float", 32},       {"uint8", 8},          {"int8", 8},
    {"uint16", 16},        {"int16", 16},       {"int32", 32},         {"int64", 64},
    {"string", 0},         {"bool", 8},         {"float16", 16},       {"double", 64},
    {"uint32", 32},        {"uint64", 64},      {"complex64", 64},     {"complex128", 128},
    {"bfloat16", 16},      {"float8e4m3fn", 8}, {"float8e4m3fnuz", 8}, {"float8e5m2", 8},
    {"float8e5m2fnuz", 8}, {"uint4", 4},        {"int4", 4},           {"float4e2m1", 4},
    {"float8e8m0", 8},     {"uint2", 2},        {"int2", 2},
});

const Layout& layout(DType dtype) {
  const auto index = static_cast<size_t>(dtype);
  return kLayouts[index < kLayouts.size() ? index : 0];
}

float widen_bfloat16(uint16_t half) { return std::bit_cast<float>(uint32_t{half} << 16); }

uint16_t narrow_bfloat16(float value) {
  const auto word = std::bit_cast<uint32_t>(value);
  if (std::isnan(value)) return (word >> 16) | 0x40;
  return (word + 0x7fff + ((word >> 16) & 1)) >> 16;
}

// A plain cast would be undefined for NaN and for floats out of range.
template <class To, class From>
To convert(From value) {
  if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    if (std::isnan(value)) return 0;
    if (std::is_same_v<To, uint64_t> && value >= 0x1p63) {
      return value < 0x1p64 ? static_cast<To>(value) : std::numeric_limits<To>::max();
    }
    if (value >= 0x1p63) return static_cast<To>(std::numeric_limits<int64_t>::max());
    return static_cast<To>(static_cast<int64_t>(std::max<double>(value, -0x1p63)));
  } else {
    return static_cast<To>(value);
  }
}

template <class Stored>
Stored get(const void* data, int64_t index) {
  return static_cast<const Stored*>(data)[index];
}

template <class Stored, class T>
void put(void* data, int64_t index, T value) {
  static_cast<Stored*>(data)[index] = convert<Stored>(value);
}

}  // namespace

std::string to_string(DType dtype) { return layout(dtype).name; }

int bits(DType dtype) { return layout(dtype).bits; }

bool is_float(DType dtype) {
  using enum DType;
  return dtype == float32 || dtype == float64 || dtype == float16 || dtype == bfloat16;
}

double largest(DType dtype) {
  switch (dtype) {
    case DType::float8e4m3: return 448;
    case DType::float8e5m2: return 57344;
    case DType::float16: return 65504;
    case DType::bfloat16: return 0x1.fep127;
    case DType::float32: return std::numeric_limits<float>::max();
    case DType::float64: return std::numeric_limits<double>::max();
    default: fail("{} is not a floating-point type", dtype);
  }
}

bool is_integral(DType dtype) {
  using enum DType;
  return (dtype >= uint8 && dtype <= int64) || dtype == boolean || dtype == uint32 ||
         dtype == uint64;
}

template <class T>
T read_element(const void* data, DType dtype, int64_t index) {
  switch (dtype) {
    case DType::float32: return convert<T>(get<float>(data, index));
    case DType::float64: return convert<T>(get<double>(data, index));
    case DType::float16: return convert<T>(static_cast<float>(get<_Float16>(data, index)));
    case DType::bfloat16: return convert<T>(widen_bfloat16(get<uint16_t>(data, index)));
    case DType::boolean: return get<uint8_t>(data, index) != 0;
    case DType::uint8: return convert<T>(get<uint8_t>(data, index));
    case DType::int8: return convert<T>(get<int8_t>(data, index));
    case DType::uint16: return convert<T>(get<uint16_t>(data, index));
    case DType::int16: return convert<T>(get<int16_t>(data, index));
    case DType::uint32: return convert<T>(get<uint32_t>(data, index));
    case DType::int32: return convert<T>(get<int32_t>(data, index));
    case DType::uint64: return convert<T>(get<uint64_t>(data, index));
    case DType::int64: return convert<T>(get<int64_t>(data, index));
    default: return convert<T>(read_small(data, dtype, index));
  }
}

template <class T>
void write_element(void* data, DType dtype, int64_t index, T value) {
  switch (dtype) {
    case DType::float32: return put<float>(data, index, value);
    case DType::float64: return put<double>(data, index, value);
    case DType::float16: return put<_Float16>(data, index, static_cast<double>(value));
    case DType::bfloat16:
      return put<uint16_t>(data, index, narrow_bfloat16(static_cast<float>(value)));
    case DType::boolean: return put<uint8_t>(data, index, value != 0);
    case DType::uint8:
    case DType::int8: return put<uint8_t>(data, index, value);
    case DType::uint16:
    case DType::int16: return put<uint16_t>(data, index, value);
    case DType::uint32:
    case DType::int32: return put<uint32_t>(data, index, value);
    case DType::uint64: return put<uint64_t>(data, index, value);
    case DType::int64: return put<int64_t>(data, index, value);
    default: return write_small(data, dtype, index, static_cast<double>(value));
  }
}

template double read_element<double>(const void*, DType, int64_t);
template int64_t read_element<int64_t>(const void*, DType, int64_t);
template void write_element<double>(void*, DType, int64_t, double);
template void write_element<int64_t>(void*, DType, int64_t, int64_t);

double round_to(DType dtype, double value) { return Tensor::scalar(dtype, value).at(0); }

int64_t element_count(std::span<const int64_t> sizes) {
  // Zeros are left out of the check, so that no stride of an empty tensor overflows either.
  constexpr int64_t kLimit = int64_t{1} << 55;
  int64_t count = 1;
  bool empty = false;
  for (const int64_t size : sizes) {
    if (size < 0) fail("shape {} has a negative size", list_text(sizes));
    if (size > kLimit / count) fail("shape {} is too large", list_text(sizes));
    empty = empty || size == 0;
    count *= std::max<int64_t>(size, 1);
  }
  return empty ? 0 : count;
}

std::string list_text(std::span<const int64_t> values) {
  std::vector<std::string> parts;
  for (const int64_t value : values) parts.push_back(std::to_string(value));
  return "[" + join(parts, ",") + "]";
}

size_t byte_size(DType dtype, std::span<const int64_t> sizes) {
  if (bits(dtype) == 0) fail("cannot hold {} elements", dtype);
  return (element_count(sizes) * bits(dtype) + 7) / 8;
}

Tensor::Tensor(DType dtype, Ints sizes) {
  const size_t count = solder::byte_size(dtype, sizes);
  limits::require_memory(count);
  // Its pages take no memory until they are written, as an optimizer's first state never is.
  const std::shared_ptr<char> zeros(static_cast<char*>(std::calloc(count + 1, 1)), std::free);
  if (!zeros) throw std::bad_alloc();
  *this = Tensor(dtype, std::move(sizes), zeros, count);
}

Tensor::Tensor(DType dtype, Ints sizes, std::string bytes) {
  const auto owner = std::make_shared<std::string>(std::move(bytes));
  *this = Tensor(dtype, std::move(sizes), {owner, owner->data()}, owner->size());
}

Tensor::Tensor(DType dtype, Ints sizes, std::shared_ptr<char> bytes, size_t count)
    : dtype_(dtype), sizes_(std::move(sizes)), bytes_(std::move(bytes)), byte_size_(count) {
  if (const size_t needed = solder::byte_size(dtype, sizes_); needed != count)
    fail("{}{} needs {} bytes, but has {}", dtype, list_text(sizes_), needed, count);
}

Tensor Tensor::as(DType dtype) const {
  if (dtype == dtype_) return *this;
  Tensor converted(dtype, sizes_);
  for (int64_t i = 0, count = size(); i < count; ++i) converted.set(i, at(i));
  return converted;
}

Tensor Tensor::of(DType dtype, Ints sizes, const std::vector<double>& values) {
  Tensor tensor(dtype, std::move(sizes));
  if (std::ssize(values) != tensor.size()) {
    fail("{} values do not fill shape {}", values.size(), list_text(tensor.sizes()));
  }
  for (int64_t i = 0; i < std::ssize(values); ++i) tensor.set(i, values[i]);
  return tensor;
}

Tensor Tensor::ints(const Ints& values) {
  Tensor tensor(DType::int64, {std::ssize(values)});
  if (!values.empty()) std::memcpy(tensor.mutable_data(), values.data(), tensor.byte_size());
  return tensor;
}

bool Tensor::operator==(const Tensor& other) const {
  return dtype_ == other.dtype_ && sizes_ == other.sizes_ &&
         (bytes_ == other.bytes_ || bytes() == other.bytes());
}

}  // namespace solder
