// With f(v) = [dropout](linear([dropout](activation(linear(v)) [⊙ gate(v)]))) [+ x]:
//   f(norm(x)), norm(f(x)) or f(x) -> FusedFeedForward(x, ...)
#include "fusion/stages.h"

namespace solder::passes {
namespace {

Rewrite feed_forward(const Match& m) {
  Attributes attributes = {{"residual", static_cast<bool>(m["sum"])}};
  const Exprs first = read_expansion(m, attributes, "1");
  read_stage(m, attributes, "2");
  if (m["sum"]) read_residual(m, attributes);
  if (m["norm"]) {
    read_norm(m, attributes);
    attributes.set("norm", &m.node("norm") == &m.root() ? "post" : "pre");
  }
  return emit("FusedFeedForward",
              {m["x"], first[0], first[1], m["w2"], m["b2"], m["scale"], m["shift"]}, attributes);
}

}  // namespace

Pass fused_feedforward() {
  const Pat x = var("x");
  const auto f = [&](const Pat& v) {
    const Pat hidden = maybe_dropout(expansion(v, "1"), "1");
    const Pat y = maybe_dropout(linear(hidden, "2"), "2");
    return residual_sum(y, x) || y;
  };
  return rule_pass(
      "fused_feedforward", "Fuse feed-forward blocks with their norm, dropouts and residual",
      {{"feed_forward", f(norm(x)) || norm(f(x)) || f(x), feed_forward}}, raising_passes());
}

}  // namespace solder::passes
