// Normalizations.
#include "common.h"
#include "solder/ir/channels.h"

namespace solder::ops {
namespace {

Types infer_layer_norm(const Signature& call) {
  const Type y{call[1].dtype, call[0].shape};
  Type statistic{static_cast<DType>(call.attributes.as<attr::LayerNorm>().stash_type)};
  if (!y.shape) return {y, statistic, statistic};
  for (size_t i = 1; i < call.inputs.size(); ++i) {
    if (call.value(i) && call[i].shape &&
        contradict(y, {y.dtype, broadcast(y.dims(), call[i].dims())})) {
      fail("input {} is {}, which does not broadcast to {}", i, call[i], y);
    }
  }
  Shape shape = y.dims();
  std::fill(shape.begin() + wrap_axis(call.attributes.as<attr::Axis>().axis, y.rank()), shape.end(),
            1);
  statistic.shape = shape;
  return {y, statistic, statistic};
}

enum class Centring : uint8_t {
  never,
  once,
  twice,  ///< Takes out the rounding error of a mean that dwarfs the spread.
};

struct Standardized {
  Ints axes;
  Expr mean, variance, deviation, unit;

  Standardized(const Call& c, Ints over, Centring centring) : axes(std::move(over)) {
    Expr centred = widened(c.x[0]);
    mean = average(centred);
    if (centring != Centring::never) centred = centred - mean;
    if (centring == Centring::twice) centred = centred - average(centred);
    variance = average(emit("Pow", {centred, centred.scalar(2)}));
    deviation = emit("Sqrt", {variance + c.attributes.as<attr::Epsilon>().epsilon});
    unit = centred / deviation;
  }
  Expr average(Expr x) const { return reduce("ReduceMean", x, axes, true); }
};

Ints last_axes(const Call& c) {
  return axis_range(wrap_axis(c.attributes.as<attr::Axis>().axis, c.x[0].rank()), c.x[0].rank());
}

Exprs decompose_layer_norm(const Call& c) {
  const Standardized s(c, last_axes(c),
                       c.attributes.has(kForKernels) ? Centring::twice : Centring::once);
  const auto stash = static_cast<DType>(c.attributes.as<attr::LayerNorm>().stash_type);
  const Expr y = cast(s.unit, c.x[0]->dtype()) * c.x[1];
  return {c.x[2] ? y + c.x[2] : y, cast(s.mean, stash), cast(1 / s.deviation, stash)};
}

Exprs decompose_rms_norm(const Call& c) {
  return {cast(Standardized(c, last_axes(c), Centring::never).unit, c.x[1]->dtype()) * c.x[1]};
}

// The statistics are computed again rather than saved. That costs a kernel next to nothing, and
// ONNX Runtime loses those outputs when it fuses a layer norm with the Add before it.
Exprs norm_gradient(const GradCall& c, Centring centring) {
  const Standardized s(c, last_axes(c), centring);
  const Expr dy = widened(c.dy[0]);
  const Expr g = cast(dy * widened(c.x[1]), s.unit->dtype());
  const Expr centred = centring == Centring::never ? g : g - s.average(g);
  Exprs dx = {(centred - s.unit * s.average(g * s.unit)) / s.deviation,
              unbroadcast(dy * cast(s.unit, dy->dtype()), c.x[1])};
  if (c.x.size() > 2 && c.x[2]) dx.push_back(unbroadcast(dy, c.x[2]));
  for (size_t i = 0; i < dx.size(); ++i) dx[i] = cast(dx[i], c.x[i]->dtype());
  return dx;
}

/// Input `i`, which has a value for each channel.
Expr per_channel(const Call& c, size_t i) {
  return along_axis(cast(c.x[i], c.x[0]->dtype()), std::min<int64_t>(1, c.x[0].rank() - 1),
                    c.x[0].rank());
}

Exprs decompose_batch_norm(const Call& c) {
  const Expr x = c.x[0];
  if (!c.attributes.as<attr::BatchNorm>().training_mode) {
    if (c.wanted.size() > 1 && c.wanted[1])
      fail("reading its saved mean or variance, or another batch norm's, is not supported");
    const Expr factor =
        per_channel(c, 1) /
        emit("Sqrt", {per_channel(c, 4) + c.attributes.as<attr::Epsilon>().epsilon});
    return {emit("FusedElementwise", {x, per_channel(c, 3), factor, per_channel(c, 2)},
                 {{"steps", "Sub 1,Mul 2,Add 3"}})};
  }
  Ints axes = axis_range(2, x.rank());
  axes.push_back(0);
  const Standardized s(c, axes, Centring::once);
  const double momentum = c.attributes.as<attr::BatchNorm>().momentum;
  const auto running = [&](Expr old, Expr now) {
    return momentum * old + (1 - momentum) * cast(flat(now), old->dtype());
  };
  return {cast(s.unit, x->dtype()) * per_channel(c, 1) + per_channel(c, 2), running(c.x[3], s.mean),
          running(c.x[4], s.variance)};
}

Types infer_batch_norm(const Signature& call) {
  const Type mean = call[3].without_contents();
  return {call[0].without_contents(), mean, mean, mean, mean};
}

Exprs decompose_instance_norm(const Call& c) {
  const Standardized s(c, axis_range(2, c.x[0].rank()), Centring::once);
  return {cast(s.unit, c.x[0]->dtype()) * per_channel(c, 1) + per_channel(c, 2)};
}

Exprs decompose_group_norm(const Call& c) {
  const Expr x = c.x[0];
  const int64_t groups = c.attributes.as<attr::GroupNorm>().num_groups;
  const Expr places = emit("ReduceProd", {sizes_of(x, 2, x.rank())});
  const Expr sizes =
      concat({sizes_of(x, 0, 1), x.ints({groups}), sizes_of(x, 1, 2) / x.ints({groups}) * places});
  const Exprs grouped = {emit("Reshape", {x, sizes}, {{"allowzero", 1}})};
  const Standardized s({grouped, c.attributes}, {2}, Centring::once);
  return {cast(reshape_like(s.unit, x), x->dtype()) * per_channel(c, 1) + per_channel(c, 2)};
}

Types infer_group_norm(const Signature& call) {
  const int64_t groups = call.attributes.as<attr::GroupNorm>().num_groups;
  const Dim channels = call[0].shape ? call[0].dim(1) : Dim::unknown();
  if (groups < 1 || contradict(channels / groups * groups, channels))
    fail("{} cannot be cut into {} groups", call[0], groups);
  for (const size_t i : {1, 2}) require_type(call, i, {common_dtype(call), Shape{channels}});
  return like_input(call);
}

Types infer_moments(const Signature& call) {
  Shape shape = call[0].dims();
  for (const int64_t axis : call.attributes.as<Moments>().axes) shape.at(axis) = 1;
  shape.insert(shape.begin(), 2);
  return {{call[0].dtype, shape}};
}

Exprs decompose_moments(const Call& c) {
  const Attributes exact = {{"epsilon", 0.0}};
  const Standardized s({c.x, exact}, c.attributes.as<Moments>().axes, Centring::twice);
  return {concat({unsqueeze(s.mean, {0}), unsqueeze(s.variance, {0})})};
}

Exprs decompose_lp_norm(const Call& c) {
  const int64_t p = c.attributes.as<attr::LpNorm>().p;
  if (p != 1 && p != 2) fail("p is {}, not 1 or 2", p);
  const Expr x = c.x[0];
  const Expr norm =
      reduce(p == 1 ? "ReduceL1" : "ReduceL2", x, {c.attributes.as<attr::Axis>().axis}, true);
  return {x / where(equal(norm, x.scalar(0)), x.scalar(1), norm)};
}

Exprs decompose_local_response_norm(const Call& c) {
  const Expr x = c.x[0];
  const auto [size, alpha, beta, bias] = c.attributes.as<attr::LocalResponseNorm>();
  if (size < 1 || size > Type::kMaxContents) fail("a size of {} is not supported", size);
  Ints pads(2 * x.rank());
  pads[wrap_axis(1, x.rank())] = (size - 1) / 2;
  pads[x.rank() + 1] = size / 2;
  const Expr squares = emit("Pad", {x * x, x.ints(pads)});
  Exprs neighbours;
  for (int64_t i = 0; i < size; ++i)
    neighbours.push_back(slice(squares, 1, i, i + 1 < size ? i + 1 - size : INT64_MAX));
  const Expr base = bias + alpha / static_cast<double>(size) * emit("Sum", neighbours);
  return {x / emit("Pow", {base, x.scalar(beta)})};
}

}  // namespace

void register_norms(Registry& registry) {
  const Attributes last_axis = Attributes::defaults<attr::LayerNorm>();
  register_op(registry,
              {.name = "LayerNormalization",
               .since = 17,
               .inputs = {"x", "scale", "shift?"},
               .outputs = {"y", "mean?", "inverse_deviation?"},
               .defaults = last_axis,
               .infer =
                   [](const Signature& call) {
                     common_dtype(call);
                     return infer_layer_norm(call);
                   },
               .decompose = decompose_layer_norm,
               .gradient = [](const GradCall& c) { return norm_gradient(c, Centring::twice); },
               .precision = kFollowsBounded});
  register_op(registry,
              {.name = "RMSNormalization",
               .since = 23,
               .inputs = {"x", "scale"},
               .defaults = last_axis,
               .infer = infer_layer_norm,
               .decompose = decompose_rms_norm,
               .gradient = [](const GradCall& c) { return norm_gradient(c, Centring::never); },
               .precision = kFollowsBounded});
  register_op(registry,
              {.name = "BatchNormalization",
               .inputs = {"x", "scale", "shift", "mean", "variance"},
               .outputs = {"y", "next_mean?", "next_variance?", "saved_mean?", "saved_variance?"},
               .defaults = Attributes::defaults<attr::BatchNorm>(),
               .infer = infer_batch_norm,
               .decompose = decompose_batch_norm,
               .precision = kFollows});
  register_op(registry, {.name = "InstanceNormalization",
                         .inputs = {"x", "scale", "shift"},
                         .defaults = {{"epsilon", 1e-5}},
                         .infer = like_input,
                         .decompose = decompose_instance_norm,
                         .precision = kFollowsBounded});
  register_op(registry, {.name = "GroupNormalization",
                         .since = 21,
                         .inputs = {"x", "scale", "shift"},
                         .defaults = {{"epsilon", 1e-5}, {"stash_type", 1}},
                         .infer = infer_group_norm,
                         .decompose = decompose_group_norm,
                         .precision = kFollowsBounded});
  register_for_plans(registry,
                     {.name = "Moments", .infer = infer_moments, .decompose = decompose_moments});
  register_op(registry, {.name = "LpNormalization",
                         .defaults = Attributes::defaults<attr::LpNorm>(),
                         .infer = like_input,
                         .decompose = decompose_lp_norm});
  register_op(registry, {.name = "LRN",
                         .defaults = Attributes::defaults<attr::LocalResponseNorm>(),
                         .infer = like_input,
                         .decompose = decompose_local_response_norm});
}

}  // namespace solder::ops
