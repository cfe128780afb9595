// norm([dropout](linear(x)) + residual) -> FusedLinearResidualNorm(x, w, b, residual, scale, shift)
#include "fusion/stages.h"

namespace solder::passes {

Pass fused_linear_residual_norm() {
  const Pat sum = (maybe_dropout(linear(var("x"))) + var("residual")).as("sum");
  const auto rewrite = [](const Match& m) {
    Attributes attributes;
    read_stage(m, attributes);
    check_residual(m);
    read_norm(m, attributes);
    return emit("FusedLinearResidualNorm",
                {m["x"], m["w"], m["b"], m["residual"], m["scale"], m["shift"]}, attributes);
  };
  return rule_pass("fused_linear_residual_norm",
                   "Fuse linear, bias, dropout, residual and layer norm",
                   {{"linear_residual_norm", norm(sum), rewrite}}, raising_passes());
}

}  // namespace solder::passes
