// x/2 · (1 + erf(x/√2))                       -> Gelu(x)
// x/2 · (1 + tanh(√(2/π) · (x + 0.044715·x³))) -> Gelu<tanh>(x)
// x · sigmoid(α·x)                            -> Swish(x)
#include <numbers>

#include "builtin.h"

namespace solder::passes {
namespace {

Rule gelu(const char* name, const Pat& curve, const char* approximate) {
  const Pat x = var("x");
  const Pat gate = maybe_cast(curve) + 1;
  const Pat half = x * 0.5 || x / 2;
  return {name,
          product({0.5, x, gate}) || x * gate / 2 || x / 2 * gate ||
              x * (gate / 2 || curve * 0.5 + 0.5) || half * curve + half,
          [=](const Match& m) {
            check_casts(m, m["x"]->dtype());
            return is_float(m["x"]->dtype())
                       ? emit("Gelu", {m["x"]}, {{"approximate", approximate}})
                       : Rewrite();
          }};
}

Rewrite swish(const Match& m) {
  check_casts(m, m["x"]->dtype());
  return emit("Swish", {m["x"]}, {{"alpha", m["alpha"] ? as_float32(m, "alpha") : 1}});
}

}  // namespace

Pass raise_gelu() {
  using std::numbers::sqrt2;
  const double root = sqrt2 * std::numbers::inv_sqrtpi;
  const double k = 0.044715;
  const Pat x = var("x");
  const Pat square = Pow(x, 2) || x * x;
  const Pat cubic = root * (x + (k * Pow(x, 3) || product({k, x, x, x}))) ||
                    product({root, x, 1 + (k * square || product({k, x, x}))}) ||
                    x * (root + root * k * square);
  const Pat wide = maybe_cast(x);
  return rule_pass("raise_gelu", "Turn GELU spelled with Erf or with Tanh into Gelu",
                   {gelu("gelu_erf", Erf(maybe_cast(wide / sqrt2 || wide * (1 / sqrt2))), "none"),
                    gelu("gelu_tanh", Tanh(maybe_cast(cubic)), "tanh")},
                   cleaning_passes());
}

Pass raise_swish() {
  const Pat x = var("x");
  const Pat scaled = maybe_cast(x * scalar("alpha") || x);
  return rule_pass(
      "raise_swish", "Turn SiLU and x * sigmoid(a * x) into Swish",
      {{"swish", x * maybe_cast(Sigmoid(scaled)) || x / (1 + Exp(Neg(scaled))), swish}},
      cleaning_passes());
}

}  // namespace solder::passes
