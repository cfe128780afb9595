// Activations, dropout and losses.
#include <cmath>
#include <numbers>

#include "common.h"

namespace solder {

bool may_drop(const Signature& dropout) {
  const bool idle = !dropout.value(2) || dropout[2].ints() == Ints{0};
  return !idle && !(dropout.value(1) && dropout.value(1)->scalar() == 0.0);
}

namespace ops {
namespace {

// gelu(x) = x·Φ(x), where Φ is the normal distribution function or its approximation by tanh.
constexpr double kTanhScale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kTanhCubic = 0.044715;

bool is_tanh_gelu(const Attributes& attributes) {
  const std::string& kind = attributes.as<attr::Gelu>().approximate;
  if (kind != "none" && kind != "tanh") fail("there is no GELU approximation '{}'", kind);
  return kind == "tanh";
}

/// 2Φ(x) - 1.
Expr gelu_curve(Expr x, bool tanh) {
  return tanh ? emit("Tanh", {kTanhScale * (x + kTanhCubic * x * x * x)})
              : emit("Erf", {x / std::numbers::sqrt2});
}

/// Φ(x), with no cancellation where it is small.
Expr gelu_gate(Expr x, bool tanh) {
  return tanh ? emit("Sigmoid", {x * (2 * kTanhScale + 2 * kTanhScale * kTanhCubic * (x * x))})
              : emit("NormalCdf", {x});
}

Exprs decompose_gelu(const Call& c) {
  if (c.attributes.has(kForKernels))
    return {c.x[0] * gelu_gate(c.x[0], is_tanh_gelu(c.attributes))};
  return {0.5 * c.x[0] * (1 + gelu_curve(c.x[0], is_tanh_gelu(c.attributes)))};
}

Exprs gelu_gradient(const GradCall& c) {
  const Expr x = widened(c.x[0]);
  const bool tanh = is_tanh_gelu(c.attributes);
  if (c.attributes.has(kForKernels)) {
    const Expr gate = gelu_gate(x, tanh);
    const Expr growth =
        tanh ? gate * (1 - gate) * (2 * kTanhScale + 6 * kTanhScale * kTanhCubic * (x * x))
             : emit("Exp", {-0.5 * (x * x)}) * (kTanhScale / 2);
    return {c.dy[0] * cast(gate + x * growth, c.x[0]->dtype())};
  }
  const Expr curve = gelu_curve(x, tanh);
  const Expr bell =
      tanh ? (1 - curve * curve) * (1 + 3 * kTanhCubic * x * x) : emit("Exp", {-0.5 * x * x});
  return {c.dy[0] * cast(0.5 * (1 + curve + kTanhScale * x * bell), c.x[0]->dtype())};
}

Expr swish_gate(const Call& c) {
  const float alpha = c.attributes.as<attr::Swish>().alpha;
  return emit("Sigmoid", {alpha == 1 ? c.x[0] : c.x[0] * alpha});
}

Types infer_softmax(const Signature& call) {
  if (call[0].shape) wrap_axis(call.attributes.as<attr::Axis>().axis, call[0].rank());
  return like_input(call);
}

Expr sum_along_axis(const Call& c, Expr x) {
  return reduce("ReduceSum", x, {c.attributes.as<attr::Axis>().axis}, true);
}

Exprs dropout_gradient(const GradCall& c) {
  const Expr dy = c.dy[0];
  const Expr training = c.x[2];
  if (!training || training.type().ints() == Ints{0}) return {dy};
  Expr scale = cast(1 / (1 - (c.x[1] ? widened(c.x[1]) : dy.scalar(0.5))), dy->dtype());
  if (!training.type().ints()) scale = where(training, scale, dy.scalar(1));
  return {dy * cast(c.y[1], dy->dtype()) * scale};
}

Types infer_cross_entropy(const Signature& call) {
  const bool reduced = call.attributes.as<attr::CrossEntropy>().reduction != "none";
  if (call[0].shape) {
    Shape labels = call[0].dims();
    labels.erase(labels.begin() + wrap_axis(1, call[0].rank()));
    require_type(call, 1, {DType::undefined, labels});
  }
  return {{call[0].dtype, reduced ? Shape{} : call[1].shape}, call[0].without_contents()};
}

Exprs decompose_cross_entropy(const Call& c) {
  const Expr log_prob = emit("LogSoftmax", {c.x[0]}, {{"axis", 1}});
  Expr labels = cast(c.x[1], DType::int64);
  Expr ignored;
  if (const std::optional<int64_t> label = c.attributes.as<attr::CrossEntropy>().ignore_index) {
    const Expr index = labels.literal(Tensor::ints({*label}));
    ignored = emit("Equal", {labels, index});
    labels = where(ignored, labels.scalar(0), labels);
  }
  const auto counted = [&](Expr x) { return ignored ? where(ignored, x.scalar(0), x) : x; };
  const Expr classes = labels.ints({1});
  const Expr picked =
      emit("GatherElements", {log_prob, emit("Unsqueeze", {labels, classes})}, {{"axis", 1}});
  const Expr surprise = -emit("Squeeze", {picked, classes});
  const Expr weight = counted(c.x[2] ? emit("Gather", {c.x[2], labels}) : full_like(surprise, 1));
  const Expr losses = counted(surprise) * weight;

  const std::string& reduction = c.attributes.as<attr::CrossEntropy>().reduction;
  const auto total = [](Expr x) { return emit("ReduceSum", {widened(x)}, {{"keepdims", 0}}); };
  if (reduction == "none") return {losses, log_prob};
  if (reduction != "sum" && reduction != "mean") fail("there is no reduction '{}'", reduction);
  const Expr loss = reduction == "sum" ? total(losses) : total(losses) / total(weight);
  return {cast(loss, losses->dtype()), log_prob};
}

}  // namespace

void register_neural(Registry& registry) {
  register_op(registry, {.name = "Gelu",
                         .since = 20,
                         .defaults = Attributes::defaults<attr::Gelu>(),
                         .infer =
                             [](const Signature& call) {
                               is_tanh_gelu(call.attributes);
                               return like_input(call);
                             },
                         .decompose = decompose_gelu,
                         .gradient = gelu_gradient,
                         .kind = OpKind::map,
                         .precision = kFollows});
  register_op(registry,
              {.name = "Swish",
               .since = 24,
               .defaults = Attributes::defaults<attr::Swish>(),
               .infer = like_input,
               .decompose = [](const Call& c) { return Exprs{c.x[0] * swish_gate(c)}; },
               .gradient =
                   [](const GradCall& c) {
                     const Expr gate = swish_gate(c);
                     return Exprs{c.dy[0] * gate *
                                  (1 + c.attributes.as<attr::Swish>().alpha * c.x[0] * (1 - gate))};
                   },
               .kind = OpKind::map,
               .precision = kFollows});
  // The standard's function body, log(exp(x) + 1), overflows from x = 89 on.
  register_op(
      registry,
      {.name = "Softplus",
       .infer = like_input,
       .decompose =
           [](const Call& c) {
             const Expr x = c.x[0];
             return Exprs{emit("Relu", {x}) + emit("Log", {1 + emit("Exp", {-emit("Abs", {x})})})};
           },
       .gradient = [](const GradCall& c) { return Exprs{c.dy[0] * emit("Sigmoid", {c.x[0]})}; },
       .kind = OpKind::map});
  register_op(registry,
              {.name = "Softmax",
               .defaults = {{"axis", -1}},
               .infer = infer_softmax,
               .gradient =
                   [](const GradCall& c) {
                     return Exprs{c.y[0] * (c.dy[0] - sum_along_axis(c, c.dy[0] * c.y[0]))};
                   },
               .precision = kBounded});
  register_op(registry,
              {.name = "LogSoftmax",
               .defaults = {{"axis", -1}},
               .infer = infer_softmax,
               .gradient = [](const GradCall& c) {
                 return Exprs{c.dy[0] - emit("Exp", {c.y[0]}) * sum_along_axis(c, c.dy[0])};
               }});
  register_op(registry, {.name = "Dropout",
                         .inputs = {"x", "ratio?", "training?"},
                         .outputs = {"y", "mask?"},
                         .infer =
                             [](const Signature& call) {
                               return Types{call[0].without_contents(),
                                            {DType::boolean, call[0].shape}};
                             },
                         .gradient = dropout_gradient,
                         .saved = [](const Attributes&) { return std::vector<size_t>{1}; },
                         .streams =
                             [](const Signature& call) {
                               return std::vector<std::string>(may_drop(call) ? 1 : 0, "seed");
                             },
                         .static_inputs = {1, 2},
                         .precision = kFollows});
  register_op(registry, {.name = "SoftmaxCrossEntropyLoss",
                         .inputs = {"scores", "labels", "weights?"},
                         .outputs = {"loss", "log_prob?"},
                         .defaults = Attributes::defaults<attr::CrossEntropy>(),
                         .infer = infer_cross_entropy,
                         .decompose = decompose_cross_entropy});
}

}  // namespace ops
}  // namespace solder
