#pragma once

#include <optional>
#include <vector>

#include "solder/ir/op.h"

// How ONNX spells axes and ranges, decoded once for shape rules and kernels alike.

namespace solder {

/// The permutation of a Transpose of that rank.
Ints permutation(const Attributes& attributes, int64_t rank);

/// For each axis of a reduction's input, whether it is reduced. Empty if the axes are not known.
std::optional<Slots> reduced_axes(const Signature& reduction);

/// The elements that a Slice takes along one axis.
struct SliceRange {
  int64_t start = 0;
  int64_t step = 1;
  int64_t count = 0;
};
/// One for each axis. The input's sizes and the Slice's operands must be known.
std::vector<SliceRange> slice_ranges(const Signature& slice);

/// Whether a Dropout may drop anything.
bool may_drop(const Signature& dropout);

}  // namespace solder
