// Ops on scaled tensors. See solder/ir/scaling.h.
#include <cmath>
#include <numbers>

#include "common.h"
#include "solder/ir/scale_rule.h"
#include "solder/ir/scaling.h"

namespace solder::ops {
namespace {

Expr entry(Expr state, int64_t place) { return reshape(slice(state, 0, place, place + 1), {}); }

Expr next_state(Expr x, Expr state, DType dtype, const ScalingRecipe& recipe) {
  const auto over_all = [](const char* op, Expr terms) {
    return emit(op, {terms}, {{"keepdims", 0}});
  };
  // Runtimes differ on whether a maximum passes NaN on. The sum is NaN unless all of x is finite.
  const Expr amax = flat(over_all("ReduceMax", emit("Abs", {x})) + over_all("ReduceSum", x - x));
  const Expr history = concat({amax, slice(state, 0, Scaling::kHistory, -1)});
  const Expr quotient =
      std::ldexp(largest(dtype), static_cast<int>(-recipe.margin)) / emit("ReduceMax", {history});
  Expr scale = emit("Clip", {quotient, x.scalar(ScaleRule::kLeast), x.scalar(ScaleRule::kMost)});
  if (recipe.power_of_two) {
    // The small term outweighs float64's error, and is less than any step of a float32.
    const Expr power = emit("Log", {cast(scale, DType::float64)}) * std::numbers::log2e + 1e-9;
    scale = cast(emit("Pow", {power.scalar(2), emit("Floor", {power})}), DType::float32);
  }
  return where(emit("Greater", {amax, x.scalar(0)}), concat({scale, 1 / scale, history}), state);
}

/// `x` as float8 holds it, in float32, and the next state.
std::pair<Expr, Expr> rounded(Expr x, Expr state, DType dtype, const Attributes& attributes) {
  x = widened(x);
  const Expr next = next_state(x, state, dtype, ScalingRecipe::of(attributes));
  const Expr used = where(equal(entry(state, Scaling::kHistory), x.scalar(0)), next, state);
  const Expr data = cast(x * entry(used, Scaling::kScale), dtype);
  return {cast(data, DType::float32) * entry(used, Scaling::kInverse), next};
}

Exprs decompose_fp8_linear(const Call& c) {
  const auto [x, next_x] = rounded(c.x[0], c.x[3], DType::float8e4m3, c.attributes);
  const auto [w, next_w] = rounded(c.x[1], c.x[4], DType::float8e4m3, c.attributes);
  const Expr y = emit("Linear", {x, w, widened(c.x[2])},
                      {{"transposed", c.attributes.as<attr::Linear>().transposed}});
  return {cast(y, c.x[0]->dtype()), next_x, next_w};
}

// Rounding counts as the identity. The bias gradient needs no product, so it sums dy as it is.
Exprs fp8_linear_gradient(const GradCall& c) {
  const auto [dy, next] = rounded(c.dy[0], c.x[5], DType::float8e5m2, c.attributes);
  const Exprs operands = {rounded(c.x[0], c.x[3], DType::float8e4m3, c.attributes).first,
                          rounded(c.x[1], c.x[4], DType::float8e4m3, c.attributes).first};
  const Attributes attributes = {{"transposed", c.attributes.as<attr::Linear>().transposed}};
  Exprs dx = emit_grad("Linear", {{operands, attributes, c.wanted}, {}, {dy}});
  dx.push_back(reduce("ReduceSum", widened(c.dy[0]), axis_range(0, dy.rank() - 1), false));
  for (Expr& gradient : dx) gradient = gradient ? cast(gradient, c.x[0]->dtype()) : gradient;
  dx.insert(dx.end(), {{}, {}, next});
  return dx;
}

Types infer_fp8_linear(const Signature& call) {
  common_dtype(call, 0, 2);
  const Types next = fp8_state_types(call, 3);
  return {linear_type(call[0], call[1], call.value(2) ? &call[2] : nullptr,
                      call.attributes.as<attr::Linear>().transposed),
          next[0], next[1]};
}

Type state_type(const Signature& call, size_t i) {
  const Type& type = call[i];
  if (type.dtype != DType::float32 || !type.is_static() || type.rank() != 1 ||
      type.sizes()[0] <= Scaling::kHistory)
    fail("input {} is {}, which is not a scaling state", i, type);
  ScalingRecipe{type.sizes()[0] - Scaling::kHistory}.check();
  return type;
}

}  // namespace

Types fp8_state_types(const Signature& call, size_t first) {
  if (call[0].dtype == DType::float64 || !is_float(call[0].dtype))
    fail("FP8 cannot stand in for {}", call[0].dtype);
  ScalingRecipe::of(call.attributes);
  state_type(call, first + 2);
  return {state_type(call, first), state_type(call, first + 1)};
}

void register_scaled(Registry& registry) {
  // Linear, with x and w rounded to E4M3, and going backward dy to E5M2.
  register_op(registry, {.name = "Fp8Linear",
                         .since = OpDef::kNotStandard,
                         .inputs = {"x", "w", "b?", "x_scaling", "w_scaling", "dy_scaling"},
                         .outputs = {"y", "next_x_scaling?", "next_w_scaling?"},
                         .defaults = Attributes::defaults<attr::Linear>(),
                         .infer = infer_fp8_linear,
                         .decompose = decompose_fp8_linear,
                         .gradient = fp8_linear_gradient,
                         .state_inputs = {3, 4, 5},
                         .backward_states = {5},
                         .precision = {.choice = kProducts.choice}});
  register_op(
      registry,
      {.name = "Unscale",
       .since = OpDef::kNotStandard,
       .inputs = {"data", "scaling"},
       .infer =
           [](const Signature& call) { return Types{{state_type(call, 1).dtype, call[0].shape}}; },
       .decompose =
           [](const Call& c) {
             // Flat, since ONNX Runtime's optimizer crashes on a cast weight times a scalar.
             const Expr flat = reshape(cast(c.x[0], DType::float32), {-1});
             return Exprs{reshape_like(flat * entry(c.x[1], Scaling::kInverse), c.x[0])};
           },
       .state_inputs = {1},
       .differentiable = false,
       .folds = false});
  // A master weight must never saturate, so its scale is not delayed.
  register_op(
      registry,
      {.name = "ScaleToFloat16",
       .since = OpDef::kNotStandard,
       .inputs = {"x", "scaling"},
       .outputs = {"data", "next_scaling"},
       .infer =
           [](const Signature& call) {
             require_type(call, 0, {DType::float32});
             return Types{{DType::float16, call[0].shape}, state_type(call, 1)};
           },
       .decompose =
           [](const Call& c) {
             const Expr next = next_state(c.x[0], c.x[1], DType::float16, {.power_of_two = true});
             return Exprs{cast(c.x[0] * entry(next, Scaling::kScale), DType::float16), next};
           },
       .state_inputs = {1},
       .differentiable = false});
}

}  // namespace solder::ops
