// Parameter updates, as PyTorch defines them. Where `applies` is false, all stays as it is.
#include <cmath>

#include "common.h"

namespace solder::ops {
namespace {

/// The first `count` inputs are alike, and a scalar learning rate follows.
Types infer_update(const Signature& call, size_t count) {
  for (size_t i = 1; i < count; ++i) require_type(call, i, call[0]);
  require_type(call, count, {call[0].dtype, Shape{}});
  return Types(count - 1, call[0].without_contents());
}

Expr updated(const Call& c, size_t state, Expr next) {
  return c.x.back() ? where(c.x.back(), next, c.x[state]) : next;
}

Exprs decompose_adamw(const Call& c) {
  const Expr w = c.x[0];
  const Expr g = c.x[1];
  const Expr rate = c.x[4];
  const auto settings = c.attributes.as<attr::AdamW>();
  const double beta1 = settings.beta1;
  const double beta2 = settings.beta2;
  // In float32, 1 - 0.999^step would keep only four digits.
  const auto correction = [&](double beta) {
    if (c.attributes.has(kForKernels)) {  // Those have no float64, and this form cancels nothing.
      const Expr t = emit("Tanh", {cast(c.x[5], w->dtype()) * (-std::log(beta) / 2)});
      return 2 * t / (1 + t);
    }
    const Expr step = cast(c.x[5], DType::float64);
    return cast(1 - emit("Pow", {step.scalar(beta), step}), w->dtype());
  };
  const Expr m = beta1 * c.x[2] + (1 - beta1) * g;
  const Expr v = beta2 * c.x[3] + (1 - beta2) * g * g;
  const Expr spread = emit("Sqrt", {v / correction(beta2)}) + settings.epsilon;
  const Expr decayed = w * (1 - rate * settings.weight_decay);
  return {updated(c, 0, decayed - rate / correction(beta1) * m / spread), updated(c, 2, m),
          updated(c, 3, v)};
}

}  // namespace

void register_optimizers(Registry& registry) {
  register_op(
      registry,
      {.name = "SGD",
       .since = OpDef::kNotStandard,
       .inputs = {"w", "g", "rate", "applies?"},
       .outputs = {"next_w"},
       .infer =
           [](const Signature& call) {
             require_type(call, 3, {DType::boolean, Shape{}});
             return infer_update(call, 2);
           },
       .decompose = [](const Call& c) { return Exprs{updated(c, 0, c.x[0] - c.x[2] * c.x[1])}; }});
  // `step` counts from 1.
  register_op(registry, {.name = "AdamW",
                         .since = OpDef::kNotStandard,
                         .inputs = {"w", "g", "m", "v", "rate", "step", "applies?"},
                         .outputs = {"next_w", "next_m", "next_v"},
                         .defaults = Attributes::defaults<attr::AdamW>(),
                         .infer =
                             [](const Signature& call) {
                               require_type(call, 5, {DType::int64, Shape{}});
                               require_type(call, 6, {DType::boolean, Shape{}});
                               return infer_update(call, 4);
                             },
                         .decompose = decompose_adamw});
}

}  // namespace solder::ops
