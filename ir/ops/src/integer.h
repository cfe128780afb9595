// What the integer ops share with the QLinear ones.
#pragma once

#include "common.h"

namespace solder::ops {

/// A scale or a zero point that holds for the whole tensor becomes a scalar.
Expr scalar_if_single(Expr parameter);
/// One of a product's left operand, which may have an entry for each row.
Expr for_rows(Expr parameter);

/// The exact sums of a ConvInteger, as int32 or as whole floating-point numbers.
struct ConvolutionSums {
  Expr sums;
  bool has_channels_last = false;

  /// A scalar, or an entry for each filter, shaped to broadcast against them.
  Expr for_filters(Expr parameter) const;
  /// `like_sums` as [batch, channels, spatial...].
  Expr with_channels_first(Expr like_sums) const;
};
ConvolutionSums convolve_integers(Expr x, Expr w, Expr x_zero, Expr w_zero, const Attributes& a);

/// The shape that a MatMul or a Conv gives these operands.
std::optional<Shape> shape_of_product(const char* op, const Type& a, const Type& b,
                                      const Attributes& attributes);

}  // namespace solder::ops
