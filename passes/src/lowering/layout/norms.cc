#include "lowering/layout/norms.h"

#include "solder/ir/channels.h"
#include "solder/ir/gradient.h"
#include "solder/ir/op_attributes.h"

namespace solder::passes {

struct NormSpeller::Site {
  const Node& node;
  Expr image;  ///< As the file has it.
  Expr last;
  int64_t channels, groups;
  bool spans_batch;
  bool scales_groups;  ///< PyTorch exports a group norm as an instance norm of the groups.

  static std::optional<Site> of(Builder& builder, const Node& node) {
    const std::string& op = node.def()->going_forward().name;
    const bool spans_batch =
        op == "BatchNormalization" && node.attributes().as<attr::BatchNorm>().training_mode;
    const bool scales_groups = op == "InstanceNormalization";
    if (!spans_batch && !scales_groups && op != "GroupNormalization") return std::nullopt;
    Value* x = node.input(first_input(node));
    Value* image = scales_groups ? behind_reshapes(x) : x;
    if (!last_source(image) || x->dtype() != DType::float32 || !x->type().shape ||
        x->type().rank() < 3 || x->type().dim(0) != image->type().dim(0) ||
        !x->type().dim(1).is_static() || !image->type().dim(1).is_static())
      return std::nullopt;
    const int64_t channels = image->type().dim(1).value();
    const int64_t groups = op == "GroupNormalization"
                               ? node.attributes().as<attr::GroupNorm>().num_groups
                               : x->type().dim(1).value();
    if (groups == 0 || channels % groups != 0) return std::nullopt;
    return Site{node,        builder(image), builder(last_source(image)), channels, groups,
                spans_batch, scales_groups};
  }

  /// What `last` was only widened from, or else that itself.
  Expr stored() const {
    const Node* cast = last->producer();
    return cast && cast->is("Cast") && is_half(cast->input(0)->dtype())
               ? last.builder()(cast->input(0))
               : last;
  }
  Ints summed_axes() const {
    Ints axes = spatial_axes(last.rank());
    if (spans_batch) axes.insert(axes.begin(), 0);
    return axes;
  }
  Expr sum(Expr x) const { return emit("ReduceSum", {x, x.ints(summed_axes())}, {{kSumsDown, 1}}); }

  /// Gives each channel the mean of its group.
  Expr pooled(Expr x) const {
    if (groups == channels) return x;
    const Expr means =
        emit("ReduceMean", {reshape(x, {-1, groups, channels / groups}), x.ints({2})});
    Ints sizes(last.rank(), 1);
    std::tie(sizes.front(), sizes.back()) = std::pair(-1, channels);
    return reshape(emit("Expand", {means, x.ints({channels / groups})}), sizes);
  }

  bool repeats_parameters() const { return scales_groups && groups != channels; }
  Expr by_channel(Expr parameter) const {
    const Expr wide = cast(parameter, DType::float32);
    if (!repeats_parameters()) return wide;
    return reshape(emit("Expand", {unsqueeze(wide, {1}), wide.ints({channels / groups})}),
                   {channels});
  }
  /// From the gradient of each image's copy of that.
  Expr gradient_of(Expr parameter, Expr terms) const {
    const int64_t count = repeats_parameters() ? groups : channels;
    if (!spans_batch)
      terms =
          emit("ReduceSum", {reshape(terms, {-1, count, channels / count}), terms.ints({0, 2})});
    return cast(reshape(terms, {count}), parameter->dtype());
  }
};

const NormSpeller::Statistics& NormSpeller::statistics_at(const Site& site) {
  const float epsilon = site.node.attributes().as<attr::Epsilon>().epsilon;
  const std::tuple key(site.stored().value(), site.groups, site.spans_batch, epsilon);
  if (statistics_.contains(key)) return statistics_.at(key);
  const Expr moments = emit("Moments", {site.last}, {{"axes", site.summed_axes()}});
  const auto moment = [&](int64_t which) {
    return emit("Squeeze", {slice(moments, 0, which, which + 1), moments.ints({0})});
  };
  const Expr own_mean = moment(0);
  const Expr mean = site.pooled(own_mean);
  Expr variance = moment(1);
  if (site.groups != site.channels) {
    const Expr distance = own_mean - mean;
    variance = site.pooled(variance + distance * distance);
  }
  const Expr inverse = 1 / emit("Sqrt", {variance + epsilon});
  return statistics_[key] = {(site.last - mean).value(), mean.value(), variance.value(),
                             inverse.value()};
}

Exprs NormSpeller::forward(const Site& site, const Exprs& x) {
  Builder& builder = site.last.builder();
  const Statistics& s = statistics_at(site);
  const Expr factor = builder(s.inverse_deviation) * site.by_channel(x[1]);
  Exprs y = {reshape_like(turned_back(builder(s.centred) * factor + site.by_channel(x[2])), x[0])};
  if (!site.spans_batch) return y;
  const double momentum = site.node.attributes().as<attr::BatchNorm>().momentum;
  for (const auto& [old, now] : {std::pair(x[3], s.mean), {x[4], s.variance}})
    y.push_back(momentum * old + (1 - momentum) * cast(reshape(builder(now), {-1}), old->dtype()));
  return y;
}

// With u the standardized image and g = dy·scale: dx = (g - mean(g) - u·mean(g·u)) / deviation.
Exprs NormSpeller::backward(const Site& site, Expr dy, const Exprs& x) {
  Builder& builder = site.last.builder();
  const Statistics& s = statistics_at(site);
  const Expr centred = builder(s.centred);
  const Expr inverse = builder(s.inverse_deviation);
  const Expr scale = site.by_channel(x[1]);
  const Expr dshift = site.sum(dy);
  const Expr dscale = site.sum(dy * centred) * inverse;
  const Expr sizes = emit("Gather", {shape_of(site.stored()), dy.ints(site.summed_axes())});
  const Expr share = inverse * (1 / cast(emit("ReduceProd", {sizes}), DType::float32));
  const Expr dx = dy * (scale * inverse) - site.pooled(dshift * scale) * share -
                  centred * (site.pooled(dscale * scale) * share * inverse);
  return {reshape_like(turned_back(dx), x[0]), site.gradient_of(x[1], dscale),
          site.gradient_of(x[2], dshift)};
}

std::optional<Exprs> NormSpeller::spell(Builder& builder, const Node& node, const Node& sized) {
  const std::optional<Site> site = Site::of(builder, node);
  const size_t first = first_input(node);
  if (!site || !node.input(0) || node.output(3) || node.output(4) ||
      element_count(sized.input(first)->type().sizes()) == 0)
    return std::nullopt;
  const Exprs x =
      builder(Values(node.inputs().begin() + static_cast<ptrdiff_t>(first), node.inputs().end()));
  if (!is_grad(node)) return forward(*site, x);
  Expr dy = builder(behind_reshapes(node.input(0)));
  if (!provably_same(dy.type(), site->image.type()))
    dy = reshape_like(builder(node.input(0)), site->image);
  return backward(*site, turner_.last(dy), x);
}

}  // namespace solder::passes
