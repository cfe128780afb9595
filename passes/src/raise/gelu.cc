// x/2 · (1 + erf(x/√2))                       -> Gelu(x)
// x/2 · (1 + tanh(√(2/π) · (x + 0.044715·x³))) -> Gelu<tanh>(x)
#include <numbers>

#include "builtin.h"

namespace solder::passes {
namespace {

Rule gelu(const char* name, const Pat& curve, const char* approximate) {
  const Pat x = var("x");
  const Pat gate = curve + 1;
  return {name, product({0.5, x, gate}) || x * gate / 2 || x / 2 * gate || x * (gate / 2),
          [=](const Match& m) {
            return is_float(m["x"]->dtype())
                       ? emit("Gelu", {m["x"]}, {{"approximate", approximate}})
                       : Rewrite();
          }};
}

}  // namespace

Pass raise_gelu() {
  using std::numbers::sqrt2;
  const double root = sqrt2 * std::numbers::inv_sqrtpi;
  const double k = 0.044715;
  const Pat x = var("x");
  const Pat cubic = root * (x + (k * Pow(x, 3) || product({k, x, x, x}))) ||
                    product({root, x, 1 + (k * Pow(x, 2) || product({k, x, x}))});
  return rule_pass("raise_gelu", "Turn GELU spelled with Erf or with Tanh into Gelu",
                   {gelu("gelu_erf", Erf(x / sqrt2 || x * (1 / sqrt2)), "none"),
                    gelu("gelu_tanh", Tanh(cubic), "tanh")},
                   {"fold_constants", "identities", "common_subexpressions"});
}

}  // namespace solder::passes
