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

/// How a convolution or a pooling slides along one spatial axis. Output `o` and tap `t` meet input
/// `o·stride + t·dilation - before`; in a transposed convolution, input and output swap roles.
struct WindowAxis {
  int64_t input = 1, output = 1, kernel = 1, stride = 1, dilation = 1, before = 0, after = 0;

  int64_t reach() const { return (kernel - 1) * dilation + 1; }
};
/// With this attribute, such a node takes and gives [batch, spatial..., channels]. Only a device
/// sets it, for its own kernels.
inline constexpr const char* kChannelsLast = "channels_last";
/// Of a Conv, ConvTranspose or pooling node whose sizes are known.
std::vector<WindowAxis> window_of(const Node& node);

/// By how much a Resize stretches each axis. Its input's sizes and its operands must be known.
std::vector<double> resize_scales(const Signature& resize);

/// Whether a Dropout may drop anything.
bool may_drop(const Signature& dropout);

}  // namespace solder
