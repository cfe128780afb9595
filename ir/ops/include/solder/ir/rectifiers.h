#pragma once

#include "solder/ir/builder.h"

// Activations, spelled so that their gradients are PyTorch's. Those of ONNX's function bodies take
// the other slope at 0, and are NaN where the exponential of the branch not taken overflows.

namespace solder {

inline Expr is_positive(Expr x) { return emit("Greater", {x, x.scalar(0)}); }

inline Expr leaky_relu(Expr x, Expr slope) { return where(is_positive(x), x, slope * x); }

inline Expr elu(Expr x, double alpha) {
  const Expr passes = is_positive(x);
  return where(passes, x, alpha * (emit("Exp", {where(passes, x.scalar(0), x)}) - 1));
}

}  // namespace solder
