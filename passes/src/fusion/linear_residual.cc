// norm([dropout](linear(x)) + residual) -> FusedLinearResidualNorm(x, w, b, residual, scale, shift)
//      [dropout](linear(x)) + residual  -> FusedLinearResidual(x, w, b, residual)
#include <algorithm>

#include "fusion/stages.h"

namespace solder::passes {
namespace {

Pat sum() { return residual_sum(maybe_dropout(linear(var("x"))), var("residual")); }

/// The residual at the size of the branch. Axes of one name are expanded, since all but odd inputs
/// make them equal.
Expr full_residual(const Match& m) {
  const Expr residual = m["residual"];
  const Type& branch = m["linear"].type();
  if (provably_same(branch, residual.type())) return residual;
  const auto are_alike = [](const Dim& a, const Dim& b) {
    return a == b || (!a.name().empty() && a.name() == b.name());
  };
  if (!provably_same(branch, m["sum"].type()) ||
      !std::ranges::equal(branch.dims(), residual.type().dims(), are_alike))
    fail("its residual adds {} and {}, which may broadcast", branch, residual.type());
  return emit("Expand", {residual, concat({sizes_of(m["x"], 0, -1), residual.ints({1})})});
}

Rewrite linear_residual(const Match& m) {
  Attributes attributes;
  read_stage(m, attributes);
  read_residual_scales(m, attributes);
  if (m["norm"]) read_norm(m, attributes);
  return emit(m["norm"] ? "FusedLinearResidualNorm" : "FusedLinearResidual",
              {m["x"], m["w"], m["b"], full_residual(m), m["scale"], m["shift"]}, attributes);
}

}  // namespace

Pass fused_linear_residual_norm() {
  return rule_pass("fused_linear_residual_norm", "Fuse linear, bias, dropout, residual and norm",
                   {{"linear_residual_norm", norm(sum()), linear_residual}}, raising_passes());
}

Pass fused_linear_residual() {
  return rule_pass("fused_linear_residual", "Fuse linear, bias, dropout and residual",
                   {{"linear_residual", sum(), linear_residual}}, raising_passes());
}

}  // namespace solder::passes
