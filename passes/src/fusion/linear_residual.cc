// norm([dropout](linear(x)) + residual) -> FusedLinearResidualNorm(x, w, b, residual, scale, shift)
//      [dropout](linear(x)) + residual  -> FusedLinearResidual(x, w, b, residual)
#include "fusion/stages.h"

namespace solder::passes {
namespace {

Pat sum() { return residual_sum(maybe_dropout(linear(var("x"))), var("residual")); }

Rewrite linear_residual(const Match& m) {
  Attributes attributes;
  read_stage(m, attributes);
  read_residual(m, attributes);
  if (m["norm"]) read_norm(m, attributes);
  return emit(m["norm"] ? "FusedLinearResidualNorm" : "FusedLinearResidual",
              {m["x"], m["w"], m["b"], m["residual"], m["scale"], m["shift"]}, attributes);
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
