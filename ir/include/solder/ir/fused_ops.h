#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "solder/ir/activation.h"
#include "solder/ir/attributes.h"

// The three fused ops are chains of the same stages, each of them optional:
//
//   norm -> expand: linear, activation, dropout -> project: linear, dropout, residual -> norm
//
// `Block` says which stages a node has and where their operands are, so that one decomposition and
// one kernel for each device serve all three.

namespace solder {

enum class NormPlace : uint8_t { none, pre, post };

struct Block {
  /// The slot of an operand that the op does not have.
  static constexpr size_t kNone = SIZE_MAX;

  struct Stage {
    size_t weight = kNone;  ///< Input slots.
    size_t bias = kNone;
    bool transposed = false;  ///< The weight is stored [out, in].
    bool drops = false;
    float ratio = 0;
    int64_t stream = 0;

    explicit operator bool() const { return weight != kNone; }
  };

  Stage expand;
  Stage project;
  Activation activation = Activation::none;
  NormPlace norm = NormPlace::none;
  float epsilon = 0;

  /// Input slots. The input `x` is slot 0, and may be the residual too.
  size_t residual = kNone;
  size_t scale = kNone;
  size_t shift = kNone;

  /// Slots of the outputs that are saved for the backward pass. The result `y` is slot 0.
  size_t hidden = kNone;  ///< What `expand` gives to `project`.
  size_t slope = kNone;   ///< The activation's derivative times the scaled mask of `expand`.
  size_t mask = kNone;    ///< Of `project`.
  size_t inner = kNone;   ///< The inner side of the norm: a pre-norm's result, a post-norm's input.

  /// `op` is FusedFeedForward, FusedLinearActivation or FusedLinearResidualNorm.
  static Block of(std::string_view op, const Attributes& attributes);
};

}  // namespace solder
