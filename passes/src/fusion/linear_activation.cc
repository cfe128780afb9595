// [dropout](activation(linear(x))) -> FusedLinearActivation(x, w, b)
#include "fusion/stages.h"

namespace solder::passes {

Pass fused_linear_activation() {
  const auto rewrite = [](const Match& m) {
    Attributes attributes;
    read_stage(m, attributes);
    read_activation(m, attributes);
    return emit("FusedLinearActivation", {m["x"], m["w"], m["b"]}, attributes);
  };
  return rule_pass("fused_linear_activation", "Fuse linear, bias, activation and dropout",
                   {{"linear_activation", maybe_dropout(activation(linear(var("x")))), rewrite}},
                   raising_passes());
}

}  // namespace solder::passes
