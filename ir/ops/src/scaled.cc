// Ops on scaled tensors. See solder/ir/scaling.h.
#include <cmath>
#include <numbers>

#include "common.h"
#include "solder/ir/quantizing.h"
#include "solder/ir/scaling.h"

namespace solder {

ScaleRule scale_rule(const Node& node) {
  const ScalingRecipe recipe = ScalingRecipe::of(node.attributes());
  const Type& state = node.input(node.is("Quantize") ? 1 : 0)->type();
  return {static_cast<float>(largest(static_cast<DType>(node.attributes().as<attr::Cast>().to))),
          static_cast<int>(state.sizes()[0] - Scaling::kHistory), static_cast<int>(recipe.margin),
          recipe.power_of_two};
}

namespace ops {
namespace {

Expr entry(Expr state, int64_t place) { return reshape(slice(state, 0, place, place + 1), {}); }

/// Runtimes differ on whether a maximum passes NaN on. The sum is NaN unless all of x is finite.
Expr amax_of(Expr x) {
  const auto over_all = [](const char* op, Expr terms) {
    return emit(op, {terms}, {{"keepdims", 0}});
  };
  return flat(over_all("ReduceMax", emit("Abs", {x})) + over_all("ReduceSum", x - x));
}

Expr next_state(Expr amax, Expr state, DType dtype, const ScalingRecipe& recipe) {
  const Expr history = concat({amax, slice(state, 0, Scaling::kHistory, -1)});
  const Expr quotient =
      std::ldexp(largest(dtype), static_cast<int>(-recipe.margin)) / emit("ReduceMax", {history});
  Expr scale =
      emit("Clip", {quotient, amax.scalar(ScaleRule::kLeast), amax.scalar(ScaleRule::kMost)});
  if (recipe.power_of_two) {
    // The small term outweighs float64's error, and is less than any step of a float32.
    const Expr power = emit("Log", {cast(scale, DType::float64)}) * std::numbers::log2e + 1e-9;
    scale = cast(emit("Pow", {power.scalar(2), emit("Floor", {power})}), DType::float32);
  }
  return where(emit("Greater", {amax, amax.scalar(0)}), concat({scale, 1 / scale, history}), state);
}

/// The state that a step scales by.
Expr state_in_use(Expr state, Expr next) {
  return where(equal(entry(state, Scaling::kHistory), state.scalar(0)), next, state);
}

/// `x` as float8 holds it, in float32, and the next state.
std::pair<Expr, Expr> rounded(Expr x, Expr state, DType dtype, const Attributes& attributes) {
  x = widened(x);
  const Expr next = next_state(amax_of(x), state, dtype, ScalingRecipe::of(attributes));
  const Expr used = state_in_use(state, next);
  const Expr data = cast(x * entry(used, Scaling::kScale), dtype);
  return {cast(data, DType::float32) * entry(used, Scaling::kInverse), next};
}

/// An operand of a layer's products, for kernels. Both directions share it.
struct Codes {
  Expr data, inverse, next;

  Codes(Expr x, Expr state, DType dtype, const Attributes& layer) {
    Attributes attributes = {{"to", static_cast<int64_t>(dtype)}};
    ScalingRecipe::of(layer).write(attributes);
    const auto emit_once = [&](const char* op, const Exprs& inputs) {
      for (const Use& use : state->uses()) {
        if (use.node && use.node->is(op) && use.node->inputs() == values_of(inputs) &&
            use.node->attributes() == attributes)
          return x.builder()(use.node->outputs());
      }
      return emit(op, inputs, attributes, {true, true});
    };
    const Exprs quantized = emit_once("Quantize", {x, state});
    const Exprs rescaled = emit_once("Rescale", {state, quantized[1]});
    std::tie(data, inverse, next) = std::tuple(quantized[0], rescaled[0], rescaled[1]);
  }

  Expr times(const Codes& b, bool transposes_a, bool transposes_b, DType to) const {
    return emit("ScaledMatMul", {data, b.data, inverse, b.inverse},
                {{"transposes_a", transposes_a},
                 {"transposes_b", transposes_b},
                 {"to", static_cast<int64_t>(to)}});
  }
};

Expr bias_gradient(Expr dy) {
  return cast(reduce("ReduceSum", widened(dy), axis_range(0, dy.rank() - 1), false), dy->dtype());
}

Exprs fp8_linear_for_kernels(const Call& c) {
  const Codes x(c.x[0], c.x[3], DType::float8e4m3, c.attributes);
  const Codes w(c.x[1], c.x[4], DType::float8e4m3, c.attributes);
  const Expr y = x.times(w, false, c.attributes.as<attr::Linear>().transposed, c.x[0]->dtype());
  return {c.x[2] ? y + c.x[2] : y, x.next, w.next};
}

Exprs fp8_gradient_for_kernels(const GradCall& c) {
  const Codes dy(c.dy[0], c.x[5], DType::float8e5m2, c.attributes);
  const Codes x(c.x[0], c.x[3], DType::float8e4m3, c.attributes);
  const Codes w(c.x[1], c.x[4], DType::float8e4m3, c.attributes);
  const bool transposed = c.attributes.as<attr::Linear>().transposed;
  const DType dtype = c.x[0]->dtype();
  const Expr db = bias_gradient(c.dy[0]);
  const Expr dw = transposed ? dy.times(x, true, false, dtype) : x.times(dy, true, false, dtype);
  return {dy.times(w, false, !transposed, dtype), dw, db, {}, {}, dy.next};
}

Exprs decompose_fp8_linear(const Call& c) {
  if (c.attributes.has(kForKernels)) return fp8_linear_for_kernels(c);
  const auto [x, next_x] = rounded(c.x[0], c.x[3], DType::float8e4m3, c.attributes);
  const auto [w, next_w] = rounded(c.x[1], c.x[4], DType::float8e4m3, c.attributes);
  const Expr y = emit("Linear", {x, w, widened(c.x[2])},
                      {{"transposed", c.attributes.as<attr::Linear>().transposed}});
  return {cast(y, c.x[0]->dtype()), next_x, next_w};
}

// Rounding counts as the identity. The bias gradient needs no product, so it sums dy as it is.
Exprs fp8_linear_gradient(const GradCall& c) {
  if (c.attributes.has(kForKernels)) return fp8_gradient_for_kernels(c);
  const auto [dy, next] = rounded(c.dy[0], c.x[5], DType::float8e5m2, c.attributes);
  const Exprs operands = {rounded(c.x[0], c.x[3], DType::float8e4m3, c.attributes).first,
                          rounded(c.x[1], c.x[4], DType::float8e4m3, c.attributes).first};
  const Attributes attributes = {{"transposed", c.attributes.as<attr::Linear>().transposed}};
  Exprs dx = emit_grad("Linear", {{operands, attributes, c.wanted}, {}, {dy}});
  dx.push_back(bias_gradient(c.dy[0]));
  for (Expr& gradient : dx) gradient = gradient ? cast(gradient, c.x[0]->dtype()) : gradient;
  dx.insert(dx.end(), {{}, {}, next});
  return dx;
}

DType target_of(const Attributes& attributes) {
  return static_cast<DType>(attributes.as<attr::Cast>().to);
}

Exprs decompose_codes(const Call& c) {
  const Expr x = widened(c.x[0]);
  const Expr amax = amax_of(x);
  const DType dtype = target_of(c.attributes);
  const Expr next = next_state(amax, c.x[1], dtype, ScalingRecipe::of(c.attributes));
  return {cast(x * entry(state_in_use(c.x[1], next), Scaling::kScale), dtype), amax};
}

Exprs decompose_rescale(const Call& c) {
  const Expr next =
      next_state(c.x[1], c.x[0], target_of(c.attributes), ScalingRecipe::of(c.attributes));
  return {entry(state_in_use(c.x[0], next), Scaling::kInverse), next};
}

Exprs decompose_scaled_product(const Call& c) {
  const auto settings = c.attributes.as<ScaledProduct>();
  const auto real = [&](size_t i) { return cast(c.x[i], DType::float32) * c.x[i + 2]; };
  const auto matrix = [&](size_t i, bool transposes) {
    const Expr rows = emit("Flatten", {real(i)}, {{"axis", -1}});
    return transposes ? transposed(rows) : rows;
  };
  const Expr a = settings.transposes_a ? matrix(0, true) : real(0);
  return {cast(matmul(a, matrix(1, settings.transposes_b)), target_of(c.attributes))};
}

Types infer_scaled_product(const Signature& call) {
  const auto settings = call.attributes.as<ScaledProduct>();
  Shape shape = settings.transposes_a ? Shape{call[0].dim(-1), 1} : call[0].dims();
  shape.back() = call[1].dim(settings.transposes_b ? 0 : -1);
  return {{target_of(call.attributes), shape}};
}

void register_fp8_parts(Registry& registry) {
  register_for_plans(registry, {.name = "Quantize",
                                .inputs = {"x", "scaling"},
                                .outputs = {"codes", "amax"},
                                .infer =
                                    [](const Signature& call) {
                                      return Types{{target_of(call.attributes), call[0].shape},
                                                   {DType::float32, Shape{1}}};
                                    },
                                .decompose = decompose_codes});
  register_for_plans(registry, {.name = "Rescale",
                                .inputs = {"scaling", "amax"},
                                .outputs = {"inverse", "next_scaling"},
                                .infer =
                                    [](const Signature& call) {
                                      return Types{{DType::float32, Shape{}},
                                                   call[0].without_contents()};
                                    },
                                .decompose = decompose_rescale});
  register_for_plans(registry, {.name = "ScaledMatMul",
                                .inputs = {"a", "b", "inverse_a", "inverse_b"},
                                .infer = infer_scaled_product,
                                .decompose = decompose_scaled_product});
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
                         .precision = kProducts});
  register_fp8_parts(registry);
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
             const Expr next =
                 next_state(amax_of(c.x[0]), c.x[1], DType::float16, {.power_of_two = true});
             return Exprs{cast(c.x[0] * entry(next, Scaling::kScale), DType::float16), next};
           },
       .state_inputs = {1},
       .differentiable = false});
}

}  // namespace ops
}  // namespace solder
