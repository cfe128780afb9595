#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "solder/ir/tensor.h"

namespace solder {

/// An integer times a product of symbols. What cannot be written so becomes a symbol of its own.
/// Dims that compare equal are equal at run time; dims that do not may or may not be.
class Dim {
 public:
  Dim(int64_t value = 0) : factor_(value) {}  // NOLINT(google-explicit-constructor)
  /// A size that equals every other of the same name.
  static Dim named(std::string name);
  /// A size that equals only its own copies.
  static Dim unknown();
  /// A size that equals every other that is the same function of an equal size.
  static Dim function(std::string name, const Dim& operand);
  /// An integer of either sign that equals only its own copies.
  static Dim unknown_integer();

  bool is_static() const { return symbols_.empty(); }
  /// Throws unless static.
  int64_t value() const;
  /// The name, if this is one named symbol or the broadcast of several of one name; else empty.
  /// Axes that a file gives one name have that name, but are equal only if its graph proves it.
  std::string name() const;
  /// Whether it is known not to be negative.
  bool is_size() const;

  /// The number that it comes to. `size_of` is asked for each symbol that is no arithmetic on
  /// others.
  int64_t evaluate(const std::function<int64_t(const Dim&)>& size_of) const;

  bool operator==(const Dim& other) const;
  friend Dim operator*(const Dim& a, const Dim& b);
  friend Dim operator+(const Dim& a, const Dim& b);
  friend Dim operator-(const Dim& a, const Dim& b) { return a + b * -1; }
  /// Truncates, as integer Div does.
  friend Dim operator/(const Dim& a, const Dim& b);
  /// The smaller of two sizes.
  friend Dim smaller(const Dim& a, const Dim& b);
  /// The size that two broadcast to. Throws if they cannot.
  friend Dim broadcast(const Dim& a, const Dim& b);
  friend std::string to_string(const Dim& dim);
  struct Hash {
    size_t operator()(const Dim& dim) const;
  };
  struct Symbol;  ///< Defined inside the library.

 private:
  explicit Dim(Symbol symbol);

  int64_t factor_ = 1;
  std::vector<std::shared_ptr<const Symbol>> symbols_;
};

using Shape = std::vector<Dim>;

Shape to_shape(std::span<const int64_t> sizes);
/// The values, if all are static.
std::optional<Ints> to_ints(const Shape& shape);
Dim product(std::span<const Dim> dims);
Shape broadcast(const Shape& a, const Shape& b);
/// Whether they are known to differ.
inline bool contradict(const Dim& a, const Dim& b) {
  return a.is_static() && b.is_static() && a != b;
}
std::string to_string(const Shape& shape);

/// What is known of a value before it is computed.
struct Type {
  /// Integer scalars and vectors up to this length carry their contents.
  static constexpr int64_t kMaxContents = 64;

  DType dtype = DType::undefined;
  std::optional<Shape> shape;     ///< Absent when even the rank is unknown.
  std::optional<Shape> contents;  ///< The elements of a small integer tensor, such as a shape.

  static Type of(const Tensor& tensor);

  /// These throw when the rank, or a size, is unknown. A negative axis counts from the end.
  const Shape& dims() const;
  int64_t rank() const { return static_cast<int64_t>(dims().size()); }
  const Dim& dim(int64_t axis) const;
  Ints sizes() const;

  bool is_static() const { return dtype != DType::undefined && shape && to_ints(*shape); }
  /// The contents, if all of them are known.
  std::optional<Ints> ints() const { return contents ? to_ints(*contents) : std::nullopt; }
  Type without_contents() const { return {dtype, shape}; }
};

/// Whether element type and shape are known to be the same.
bool provably_same(const Type& a, const Type& b);
/// Whether they are known to differ.
bool contradict(const Type& a, const Type& b);
std::string to_string(const Type& type);

/// `axis` in [0, rank), where a negative one counts from the end. Throws when it is out of range.
int64_t wrap_axis(int64_t axis, int64_t rank);

}  // namespace solder
