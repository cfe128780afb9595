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
/// `o·stride + t·dilation - before`; in a transposed convolution, input and output swap roles. A
/// pooling's automatic padding is negative where its strides pass over elements.
struct WindowAxis {
  int64_t input = 1, output = 1, kernel = 1, stride = 1, dilation = 1, before = 0, after = 0;

  int64_t reach() const { return (kernel - 1) * dilation + 1; }
};
/// With this attribute, such a node takes and gives [batch, spatial..., channels]. Only a device
/// sets it, for its own kernels.
inline constexpr const char* kChannelsLast = "has_channels_last";
/// Of a Conv, ConvTranspose or pooling node whose sizes are known.
std::vector<WindowAxis> window_of(const Node& node);
std::vector<WindowAxis> window_of(const OpDef& def, const Signature& call);

/// Where ONNX's checker and ONNX Runtime disagree on a result's size, its shape rule leaves that
/// symbolic, so that no pass writes either into a file. With this attribute it gives ONNX
/// Runtime's. Only the executor sets it.
inline constexpr const char* kSettlesSizes = "settles_sizes";

/// With this attribute, a node decomposes for a generated kernel and not for a file: into ops that
/// keep more digits, and that may be only for plans.
inline constexpr const char* kForKernels = "for_kernels";

/// The 16-bit type to which a FusedAttention that was widened to float32 rounds its scores after
/// each bias. That decides what a row gives which a finite mask hides entirely.
inline constexpr const char* kScoreType = "score_type";
/// Float32 if it has no such attribute.
DType score_type(const Attributes& attention);

/// What a Resize does along one axis.
struct ResizeAxis {
  int64_t input = 1, output = 1;
  double scale = 1;
  bool is_scale_rounded = false;  ///< It was given as a float32, not as a ratio of sizes.
  double start = 0, end = 1;      ///< Of the region that it crops, as parts of the input.
};
/// One for each axis. The input's sizes and the Resize's operands must be known.
std::vector<ResizeAxis> resize_axes(const Signature& resize);

/// Whether a Dropout may drop anything.
bool may_drop(const Signature& dropout);

}  // namespace solder
