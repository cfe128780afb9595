// (x - mean) / √(mean((x - mean)²) + ε) · scale + shift -> LayerNormalization(x, scale, shift)
#include <algorithm>

#include "builtin.h"
#include "solder/ir/op_geometry.h"

namespace solder::passes {
namespace {

Rewrite layer_norm(const Match& m) {
  const Expr x = m["x"];
  if (!is_float(x->dtype())) return {};
  if (x->dtype() == DType::float64)
    return decline("LayerNormalization would compute it in float32");
  const std::optional<Slots> axes = reduced_axes(signature_of(m.node("mean")));
  if (!axes || axes != reduced_axes(signature_of(m.node("variance"))) || axes->empty() ||
      !axes->back() || !std::is_sorted(axes->begin(), axes->end())) {
    return decline("its two means are not over the same last axes");
  }
  const auto count = std::count(axes->begin(), axes->end(), true);
  const Shape row(x.type().dims().end() - count, x.type().dims().end());

  Exprs inputs = {x};
  if (!m["scale"]) {
    const std::optional<Ints> sizes = to_ints(row);
    if (!sizes) return decline("it has no scale, and its rows have no fixed size");
    inputs.push_back(emit("Expand", {x.scalar(1), x.ints(*sizes)}));
  }
  for (const char* name : {"scale", "shift"}) {
    if (!m[name]) continue;
    inputs.push_back(with_trailing_shape(m[name], row));
    if (!inputs.back())
      return decline("its {} is {}, not one value for each of {}", name, m[name].type(), row);
  }
  return emit("LayerNormalization", inputs, {{"axis", -count}, {"epsilon", m.number("epsilon")}});
}

}  // namespace

Pass raise_layer_norm() {
  const Pat x = var("x");
  const Pat scale = var("scale");
  const Pat centred = x - ReduceMean(x, maybe_var("axes")).as("mean");
  const Pat variance =
      ReduceMean(Pow(centred, 2) || centred * centred, maybe_var("same_axes")).as("variance");
  const Pat padded = variance + scalar("epsilon");
  const Pat deviation = Sqrt(padded);
  const Pat inverse = Reciprocal(deviation) || 1 / deviation || Pow(padded, -0.5);
  const Pat unit = centred / deviation || centred * inverse;
  const Pat scaled = centred / deviation * scale || centred * scale / deviation ||
                     product({centred, inverse, scale});
  return rule_pass("raise_layer_norm",
                   "Turn a layer norm spelled with ReduceMean into LayerNormalization",
                   {{"layer_norm", scaled + var("shift") || scaled || unit, layer_norm}},
                   {"fold_constants", "identities", "common_subexpressions"});
}

}  // namespace solder::passes
