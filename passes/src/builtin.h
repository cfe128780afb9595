#pragma once

#include "solder/passes/rule.h"

namespace solder::passes {

Pass dead_code();
Pass fold_constants();
Pass identities();
Pass inference_dropout();
Pass common_subexpressions();

Pass raise_linear();
Pass raise_gelu();
Pass raise_layer_norm();

Pass fused_feedforward();
Pass fused_linear_residual_norm();
Pass fused_linear_activation();

// NOLINTBEGIN(readability-identifier-naming): patterns spell ops as ONNX does.
inline constexpr patterns::Op Dropout{"Dropout"}, Erf{"Erf"}, Gelu{"Gelu"}, Gemm{"Gemm"},
    LayerNormalization{"LayerNormalization"}, Linear{"Linear"}, MatMul{"MatMul"}, Pow{"Pow"},
    Reciprocal{"Reciprocal"}, ReduceMean{"ReduceMean"}, Relu{"Relu"}, Sqrt{"Sqrt"}, Tanh{"Tanh"},
    Transpose{"Transpose"};
// NOLINTEND(readability-identifier-naming)

using patterns::maybe_var;
using patterns::op;
using patterns::product;
using patterns::scalar;
using patterns::var;

/// `x` with exactly the shape `trailing`, if it has that shape apart from leading ones. Else
/// absent.
Expr with_trailing_shape(Expr x, const Shape& trailing);

}  // namespace solder::passes
