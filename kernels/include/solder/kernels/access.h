#pragma once

#include <compare>
#include <optional>
#include <utility>
#include <vector>

#include "solder/ir/tensor.h"

// Index arithmetic: how a loop over rows and columns finds a tensor's elements.

namespace solder {

/// One place of an index that is written in mixed bases, and how far it moves in a tensor.
struct Digit {
  int64_t size = 1;
  int64_t stride = 0;
  bool is_fixed = true;  ///< The model fixes the size, so that no input changes it.

  /// These go by size and stride alone.
  std::strong_ordering operator<=>(const Digit& other) const {
    return std::pair(size, stride) <=> std::pair(other.size, other.stride);
  }
  bool operator==(const Digit& other) const { return size == other.size && stride == other.stride; }
};
/// From the slowest to the fastest.
using Digits = std::vector<Digit>;

/// The same walk in as few digits as possible. One of a single place has none.
Digits merged(const Digits& digits);
/// How many places they go through.
int64_t count_of(const Digits& digits);
/// Whether they ever leave the first place.
bool moves(const Digits& digits);

/// The element at a row and a column is at `offset`, plus what each digit of the two adds.
struct Access {
  Digits rows, columns;  ///< Merged.
  int64_t offset = 0;

  /// The least and the greatest offset.
  std::pair<int64_t, int64_t> range() const;
  /// How many different elements it visits.
  int64_t elements() const;

  /// This goes through a dense tensor with the sizes of `axes`. The result goes through the same
  /// elements where they lie with the strides of `axes`, from `start` on. Empty if no digits do.
  std::optional<Access> through(const Digits& axes, int64_t start = 0) const;

  auto operator<=>(const Access&) const = default;
};

}  // namespace solder
