// [dropout](activation(linear(x)) [⊙ gate(x)]) -> FusedLinearActivation(x, w, b)
#include "fusion/stages.h"

namespace solder::passes {

Pass fused_linear_activation() {
  const auto rewrite = [](const Match& m) {
    Attributes attributes;
    const Exprs layer = read_expansion(m, attributes);
    return emit("FusedLinearActivation", {m["x"], layer[0], layer[1]}, attributes);
  };
  return rule_pass("fused_linear_activation", "Fuse linear, bias, activation and dropout",
                   {{"linear_activation", maybe_dropout(expansion(var("x"))), rewrite}},
                   raising_passes());
}

}  // namespace solder::passes
