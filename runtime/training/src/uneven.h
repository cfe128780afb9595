#pragma once

#include "solder/ir/graph.h"

namespace solder {

/// Examples of uneven length for one input, which lie end to end in one array.
class UnevenArray {
 public:
  /// Throws if `lengths` do not add up to the first axis of `elements`, or do not fit `input`.
  UnevenArray(Tensor elements, const Tensor& lengths, const Value& input);

  int64_t rows() const { return std::ssize(starts_) - 1; }
  const Tensor& elements() const { return elements_; }
  /// The row that has that element.
  int64_t row_of(int64_t index) const;
  /// Of the longest of those rows, or the input's own if that is fixed.
  int64_t padded_length(std::span<const int64_t> rows) const;
  /// Those rows in the type of `input`, each filled up to `length` with `padding`.
  Tensor padded(std::span<const int64_t> rows, int64_t length, const Value& input) const;

  double padding = 0;

 private:
  int64_t length_of(int64_t row) const { return starts_[row + 1] - starts_[row]; }

  Tensor elements_;
  Ints starts_ = {0};  // Of each row, and then the end.
  std::optional<int64_t> fixed_length_;
};

}  // namespace solder
