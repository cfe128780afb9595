// x·w + b -> Linear(x, w, b), one step at a time.
#include "builtin.h"
#include "solder/ir/op_attributes.h"

namespace solder::passes {
namespace {

bool is_float_matrix(Expr w) { return is_float(w->dtype()) && w.type().shape && w.rank() == 2; }

Rewrite linear(const Match& m, bool transposed) {
  const Expr w = m["w"];
  if (!is_float_matrix(w)) return {};
  if (w->producer() && w->producer()->is("DequantizeLinear"))
    return decline("its weight is quantized, and runtimes look for that very form");
  Expr bias = m["b"];
  if (bias) bias = with_trailing_shape(bias, {w.type().dim(transposed ? 0 : 1)});
  if (m["b"] && !bias) return {};
  return emit("Linear", {m["x"], w, bias}, {{"transposed", transposed}});
}

bool is_transposed(const Match& m) {
  return m.node("linear").attributes().as<attr::Linear>().transposed;
}

}  // namespace

Pass raise_linear() {
  const Pat x = var("x");
  const Pat w = var("w");
  const Pat b = maybe_var("b");
  const auto any_linear = [&](const Pat& weight, const std::vector<Pat>& bias) {
    return (bias.empty() ? Linear(x, weight) : Linear(x, weight, bias[0]))
        .with_any("transposed")
        .as("linear");
  };
  return rule_pass(
      "raise_linear", "Turn MatMul or Gemm, with its bias and its transposed weight, into Linear",
      {{"matmul", MatMul(x, w), [](const Match& m) { return linear(m, false); }},
       {"gemm", Gemm(x, w, b).with_any("transB"),
        [](const Match& m) { return linear(m, m.root().attributes().as<attr::Gemm>().trans_b); }},
       {"bias", any_linear(w, {}) + b, [](const Match& m) { return linear(m, is_transposed(m)); }},
       {"transposed_weight", any_linear(Transpose(w).with("perm", Ints{1, 0}) || Transpose(w), {b}),
        [](const Match& m) { return linear(m, !is_transposed(m)); }}},
      {"fold_constants", "identities", "resolve_shapes"});
}

}  // namespace solder::passes
