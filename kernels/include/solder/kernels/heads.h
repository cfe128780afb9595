#pragma once

#include <array>

#include "solder/kernels/layout.h"

// Where the operands of attention and of rotary positions lie, worked out once for every device.

namespace solder {

/// A matrix for each batch item and head, whose rows are dense. All count elements.
struct HeadLayout {
  int64_t first = 0, batch = 0, head = 0, row = 0;

  int64_t at(int64_t item, int64_t index, int64_t line = 0) const {
    return first + item * batch + index * head + line * row;
  }
};

struct HeadOperand {
  Buffer<const float> buffer;
  HeadLayout layout;
};

/// An operand that broadcasts over four axes. Along the last, its stride is 0 or 1.
struct Term {
  Buffer<const float> buffer;  ///< May be absent, and of any type.
  Ints strides = Ints(4);

  static Term of(KernelContext& context, size_t slot);
};

/// A TiledAttention node or its gradient.
struct AttentionLayout {
  Attention settings;
  DType score_type = DType::float32;
  DropoutRule dropout;
  size_t first = 0;  ///< The slot of the forward op's first input.
  int64_t batch = 0, heads = 0, kv_heads = 0, queries = 0, keys = 0, size = 0, value_size = 0;
  /// Which forward input holds each of q, k and v, and where in it or in its gradient, when dense.
  std::array<size_t, 3> slots = {Attention::q, Attention::k, Attention::v};
  std::array<HeadLayout, 3> dense;
  HeadLayout y;

  /// Empty if anything is empty, or anything but the masks broadcasts.
  static std::optional<AttentionLayout> of(const KernelContext& context);

  /// q, k or v. It is read where it lies if each row starts on a boundary of so many bytes.
  HeadOperand operand(KernelContext& context, size_t which, int64_t alignment) const;
  /// Of one product of queries and keys over that depth.
  double flops(int64_t depth) const;
};

/// A FusedRotaryEmbedding node or its gradient. Each row of `to` is that of `from`, turned.
struct RotaryLayout {
  Ints sizes;  ///< Batch, heads, length and size.
  HeadOperand from;
  Buffer<float> result;
  HeadLayout to;
  Term cos, sin;
  bool is_interleaved = false;
  bool is_backward = false;

  /// Empty if a table is larger than `x`, repeats along a row, or needs a gradient.
  static std::optional<RotaryLayout> of(KernelContext& context);
};

}  // namespace solder
