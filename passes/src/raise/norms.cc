// (x - mean) / √(mean((x - mean)²) + ε) · scale + shift -> LayerNormalization(x, scale, shift)
// x / √(mean(x²) + ε) · scale                             -> RMSNormalization(x, scale)
#include <algorithm>

#include "builtin.h"
#include "solder/ir/op_geometry.h"

namespace solder::passes {
namespace {

Rewrite as_norm(const Match& m) {
  const Expr x = m["x"];
  const char* op = m["mean"] ? "LayerNormalization" : "RMSNormalization";
  if (!is_float(x->dtype())) return {};
  if (x->dtype() == DType::float64) return decline("{} would compute it in float32", op);
  check_casts(m, x->dtype());
  const std::optional<Slots> axes = reduced_axes(signature_of(m.node("variance")));
  if (!axes || (m["mean"] && axes != reduced_axes(signature_of(m.node("mean")))) || axes->empty() ||
      !axes->back() || !std::is_sorted(axes->begin(), axes->end())) {
    return decline("its means are not over the same last axes");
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
    if (m[name]->dtype() != x->dtype()) return decline("its {} is not {}", name, x->dtype());
    inputs.push_back(with_trailing_shape(m[name], row));
    if (!inputs.back())
      return decline("its {} is {}, not one value for each of {}", name, m[name].type(), row);
  }
  return emit(op, inputs, {{"axis", -count}, {"epsilon", m.number("epsilon")}});
}

/// The ways to divide `v` by its root mean square. It may be cast to a wider type, and back.
struct Spellings {
  Pat inverse, unit, scaled;

  static Spellings of(const Pat& given) {
    const Pat v = maybe_cast(given);
    const Pat scale = var("scale");
    const Pat padded =
        ReduceMean(Pow(v, 2) || v * v, maybe_var("axes")).as("variance") + scalar("epsilon");
    const Pat deviation = Sqrt(padded);
    const Pat inverse = maybe_cast(Reciprocal(deviation) || 1 / deviation || Pow(padded, -0.5));
    const Pat unit = maybe_cast(v / maybe_cast(deviation) || v * inverse);
    return {inverse, unit,
            unit * scale || v * scale / deviation || v * scale * inverse || v * (inverse * scale)};
  }
};

}  // namespace

Pass raise_layer_norm() {
  const Pat x = maybe_cast(var("x"));
  const Pat mean = ReduceMean(x, maybe_var("same_axes")).as("mean");
  const auto [inverse, unit, scaled] = Spellings::of(x - mean);
  const Pat factor = inverse * var("scale");
  const Pat shifted = scaled + var("shift") || x * factor + (var("shift") - mean * factor);
  return rule_pass("raise_layer_norm",
                   "Turn a layer norm spelled with ReduceMean into LayerNormalization",
                   {{"layer_norm", shifted || scaled || unit, as_norm}}, cleaning_passes());
}

Pass raise_rms_norm() {
  const auto [inverse, unit, scaled] = Spellings::of(var("x"));
  return rule_pass("raise_rms_norm",
                   "Turn an RMS norm spelled with ReduceMean into RMSNormalization",
                   {{"rms_norm", scaled || unit, as_norm}}, {"raise_layer_norm"});
}

}  // namespace solder::passes
