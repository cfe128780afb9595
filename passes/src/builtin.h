#pragma once

#include "solder/passes/rule.h"

namespace solder::passes {

Pass dead_code();
Pass inline_functions();
Pass fold_constants();
Pass inline_branches();
Pass unpack_sequences();
Pass identities();
Pass inference_dropout();
Pass resolve_shapes();
Pass merge_layouts();
Pass merge_pairs();
Pass common_subexpressions();

Pass raise_linear();
Pass raise_gelu();
Pass raise_swish();
Pass raise_layer_norm();
Pass raise_rms_norm();
Pass hoist_reshapes();

Pass fused_feedforward();
Pass fused_attention();
Pass fused_rotary();
Pass fused_integer_linear();
Pass merge_projections();
Pass fold_batch_norm();
Pass fold_into_convolution();
Pass fold_into_linear();
Pass fused_convolution();
Pass fused_linear_residual_norm();
Pass fused_linear_activation();
Pass fused_linear_residual();
Pass fused_elementwise();

/// The pass with those of its options changed.
Pass configured(const Pass& pass, const Attributes& options);

/// Computes outside an If what both of its branches make of the same weights, if nothing else reads
/// those. Returns the number of nodes.
size_t hoist_from_branches(Graph& graph);

/// The passes that leave no copies, shape arithmetic or duplicates in a pattern's way.
std::vector<std::string> cleaning_passes();
/// The rules of `merge_layouts`, for passes whose own rules leave it new work.
std::vector<Rule> layout_rules();

// NOLINTBEGIN(readability-identifier-naming): patterns spell ops as ONNX does.
inline constexpr patterns::Op Cast{"Cast"}, Conv{"Conv"}, Dropout{"Dropout"}, Erf{"Erf"},
    Exp{"Exp"}, Expand{"Expand"}, Gelu{"Gelu"}, Gemm{"Gemm"}, IsNaN{"IsNaN"},
    LayerNormalization{"LayerNormalization"}, Linear{"Linear"}, MatMul{"MatMul"}, Neg{"Neg"},
    Pow{"Pow"}, Reciprocal{"Reciprocal"}, ReduceMean{"ReduceMean"}, Relu{"Relu"},
    RMSNormalization{"RMSNormalization"}, Sigmoid{"Sigmoid"}, Softmax{"Softmax"}, Sqrt{"Sqrt"},
    Swish{"Swish"}, Tanh{"Tanh"}, Transpose{"Transpose"}, Where{"Where"};
// NOLINTEND(readability-identifier-naming)

using patterns::maybe_var;
using patterns::op;
using patterns::product;
using patterns::scalar;
using patterns::var;

/// `x` with exactly the shape `trailing`, if it has that shape apart from leading ones. Else
/// absent.
Expr with_trailing_shape(Expr x, const Shape& trailing);

/// Any op that only gives `x` another shape. Its second operand, if any, is named `shape`.
Pat view(const Pat& x, const std::string& shape);
/// `x` with the shape `to`. The match's Reshapes supply the sizes that only the run can tell.
/// Absent if there is no exact way.
Expr reshaped(Expr x, const Shape& to, const Match& m);

/// `y`, with the type of the match's root. It is for a rule that is known to keep sizes which the
/// shape rules cannot show to be equal.
Expr typed_as_root(const Match& m, Expr y);

/// A named scalar, for an attribute. Throws if that cannot hold it.
float as_float32(const Match& m, const std::string& name);

/// `x`, or a Cast of it.
Pat maybe_cast(const Pat& x);
/// Throws unless each Cast in the match is to `dtype` or a wider floating-point type.
void check_casts(const Match& m, DType dtype);

}  // namespace solder::passes
