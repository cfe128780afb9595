#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "solder/ir/dtype.h"

namespace solder {

/// Element `index` of a numeric array, converted to `T`: double or int64_t.
template <class T>
T read_element(const void* data, DType dtype, int64_t index);
/// Floats round to nearest even, and float8 saturates, even from infinity. A float becomes an
/// integer by truncating, and integers wrap.
template <class T>
void write_element(void* data, DType dtype, int64_t index, T value);
/// The nearest value that `dtype` can hold.
double round_to(DType dtype, double value);

using Ints = std::vector<int64_t>;

/// The product of `sizes`. Throws if one is negative or the product is beyond any memory.
int64_t element_count(std::span<const int64_t> sizes);
/// For example "[2,3]".
std::string list_text(std::span<const int64_t> values);

/// A dense row-major array in host memory. Copies share their elements, so only whoever makes a
/// tensor writes to it, and only before handing it on.
class Tensor {
 public:
  Tensor() = default;
  /// Filled with zeros.
  Tensor(DType dtype, Ints sizes);
  /// Takes over little-endian bytes. Throws if their number does not fit the sizes.
  Tensor(DType dtype, Ints sizes, std::string bytes);

  /// Shares bytes that stay where they are, such as part of a mapped file. They must be aligned.
  Tensor(DType dtype, Ints sizes, std::shared_ptr<char> bytes, size_t count);

  static Tensor of(DType dtype, Ints sizes, const std::vector<double>& values);
  static Tensor scalar(DType dtype, double value) { return of(dtype, {}, {value}); }
  /// A one-dimensional int64 tensor.
  static Tensor ints(const Ints& values);

  DType dtype() const { return dtype_; }
  const Ints& sizes() const { return sizes_; }
  int64_t size() const { return element_count(sizes_); }
  size_t byte_size() const { return byte_size_; }
  const void* data() const { return bytes_.get(); }
  void* mutable_data() { return bytes_.get(); }
  std::string_view bytes() const { return {bytes_.get(), byte_size_}; }

  double at(int64_t index) const { return read_element<double>(data(), dtype_, index); }
  int64_t int_at(int64_t index) const { return read_element<int64_t>(data(), dtype_, index); }
  void set(int64_t index, double value) { write_element(mutable_data(), dtype_, index, value); }

  /// With each element converted, by way of a double.
  Tensor as(DType dtype) const;

  /// Equal type, sizes and bits.
  bool operator==(const Tensor& other) const;

 private:
  DType dtype_ = DType::undefined;
  Ints sizes_;
  std::shared_ptr<char> bytes_;
  size_t byte_size_ = 0;
};

/// The bytes that a tensor of this type and these sizes takes.
size_t byte_size(DType dtype, std::span<const int64_t> sizes);

using Tensors = std::map<std::string, Tensor, std::less<>>;

}  // namespace solder
