#pragma once

#include "solder/ir/fused_ops.h"

namespace solder {

/// The operands of that op, of which the first four are a MatMulInteger's:
///
///     y = activation(float(MatMulInteger(a, b, a_zero, b_zero) + offset) · scale + bias) +
///     residual
struct FusedIntegerLinear {
  enum Slot : uint8_t { a, b, a_zero, b_zero, offset, scale, bias, residual, count };

  /// Whether an operand after the fourth has the shape that a kernel wants for the product `y`.
  /// `scale` is one number or a row, `offset` and `bias` are rows, and `residual` is like `y`.
  static bool is_plain(Slot slot, const Type& operand, const Type& y);
};

}  // namespace solder
