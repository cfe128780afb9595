#pragma once

#include "solder/ir/fused_ops.h"

namespace solder {

/// The operands of an op that only plans have, of which the first four are a MatMulInteger's:
///
///     y = activation(float(MatMulInteger(a, b, a_zero, b_zero) + offset) · scale + bias) +
///     residual
///
/// `scale` is one number or a row. `offset` and `bias` are rows, and `residual` is like `y`.
struct ScaledIntegerProduct {
  enum Slot : uint8_t { a, b, a_zero, b_zero, offset, scale, bias, residual, count };
};

}  // namespace solder
