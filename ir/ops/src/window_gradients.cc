// The gradients of convolutions and pooling, in plain ops.
#include "windows.h"

namespace solder::ops {
namespace {

/// Swaps the first two axes.
Expr swapped(Expr x) {
  Ints order = axis_range(0, x.rank());
  std::swap(order[0], order[1]);
  return transpose(x, order);
}

/// How a gradient's forward op slid.
struct Sliding {
  Ints kernel, strides, dilations, before, after;
  Ints skipped;  ///< What negative padding leaves out before the first window.

  Sliding(const GradCall& c, Slide slide) {
    const Values operands = values_of(c.x);
    const int64_t axes = c.x[0].rank() - 2;
    const bool needs_sizes = pads_to_fit(c.attributes) || c.attributes.has("output_shape");
    for (int64_t i = 0; i < axes; ++i) {
      if (needs_sizes && !c.x[0].type().dim(i + 2).is_static())
        fail("its auto_pad or output_shape needs fixed spatial sizes, and its input is {}",
             c.x[0].type());
      const WindowAxis axis =
          needs_sizes ? sized_axis({operands, c.attributes}, slide, i)
                      : declared_axis(c.attributes,
                                      slide == Slide::pooling ? nullptr : &c.x[1].type(), axes, i);
      kernel.push_back(axis.kernel);
      strides.push_back(axis.stride);
      dilations.push_back(axis.dilation);
      before.push_back(std::max<int64_t>(axis.before, 0));
      after.push_back(std::max<int64_t>(axis.after, 0));
      skipped.push_back(before.back() - axis.before);
    }
  }

  /// What the last stride may leave unread of each axis.
  Ints slack() const {
    Ints extra = strides;
    for (int64_t& size : extra) --size;
    return extra;
  }
  /// They leave room for every window, and perhaps for one more.
  Ints ample_pads() const {
    Ints pads = before;
    for (size_t i = 0; i < after.size(); ++i) pads.push_back(after[i] + strides[i] - 1);
    return pads;
  }
};

/// From `first` on, as much of each spatial axis as `model` has.
Expr cropped(Expr x, const Ints& first, Expr model) {
  return emit("Slice", {x, x.ints(first), x.ints(first) + sizes_of(model, 2, model.rank()),
                        x.ints(axis_range(2, x.rank()))});
}

/// Moves the elements further along each spatial axis, and keeps the sizes.
Expr shifted(Expr x, const Ints& by) {
  if (by == Ints(by.size())) return x;
  Ints pads(2 * x.rank());
  for (size_t i = 0; i < by.size(); ++i) {
    pads[i + 2] = by[i];
    pads[x.rank() + i + 2] = -by[i];
  }
  return emit("Pad", {x, x.ints(pads)});
}

// These three are convolutions that come out too large, and are cut to size.

/// conv(wide, w), which is like `narrow`.
Expr collect(const Sliding& s, Expr wide, Expr w, Expr narrow, int64_t groups) {
  const Attributes window = {{"group", groups},
                             {"strides", s.strides},
                             {"dilations", s.dilations},
                             {"pads", s.ample_pads()}};
  return cropped(emit("Conv", {wide, w}, window), Ints(s.strides.size()), narrow);
}

/// The transpose of that, which is like `wide`.
Expr spread(const Sliding& s, Expr narrow, Expr w, Expr wide, int64_t groups) {
  const Attributes window = {{"group", groups},
                             {"strides", s.strides},
                             {"dilations", s.dilations},
                             {"output_padding", s.slack()}};
  return cropped(emit("ConvTranspose", {narrow, w}, window), s.before, wide);
}

/// What is like `w`, from the two images that it joins.
Expr correlate(const Sliding& s, Expr wide, Expr narrow, Expr w, int64_t groups) {
  const int64_t rank = wide.rank();
  // [N, G·C, ...] becomes [C, G·N, ...], so that the batch is what is summed over.
  Ints order = axis_range(0, rank + 1);
  std::swap(order[0], order[2]);
  const Expr sizes = sizes_of(wide, 2, rank);
  const Expr grouped = emit("Reshape", {wide, concat({w.ints({0, groups, -1}), sizes})});
  const Expr by_channel =
      emit("Reshape", {transpose(grouped, order), concat({w.ints({0, -1}), sizes})});
  Ints pads = s.before;
  pads.insert(pads.end(), s.after.begin(), s.after.end());
  const Attributes window = {
      {"group", groups}, {"strides", s.dilations}, {"dilations", s.strides}, {"pads", pads}};
  return swapped(cropped(emit("Conv", {by_channel, swapped(narrow)}, window), Ints(rank - 2), w));
}

/// The sizes of `count` images of one channel, each like a plane of `x`.
Expr as_planes(Expr x, int64_t count) {
  return concat({x.ints({count, 1}), sizes_of(x, 2, x.rank())});
}

Expr unit_taps(const Sliding& s, Expr like) {
  return emit("Expand", {like.scalar(1), concat({like.ints({1, 1}), like.ints(s.kernel)})});
}

/// Adds each of a pooling's `shares` to all places of its window in `x`.
Expr spread_over_windows(const Sliding& s, Expr shares, Expr x) {
  const Expr planes = emit("Reshape", {shares, as_planes(shares, -1)});
  return shifted(reshape_like(spread(s, planes, unit_taps(s, x), x, 1), x), s.skipped);
}

Expr channel_sums(Expr x) {
  Ints summed = axis_range(2, x.rank());
  summed.push_back(0);
  return reduce("ReduceSum", x, summed, false);
}

}  // namespace

Exprs convolution_gradient(const GradCall& c) {
  const auto [x, w, dy] = std::tuple(c.x[0], c.x[1], c.dy[0]);
  const Sliding s(c, Slide::convolution);
  const int64_t groups = c.attributes.as<attr::Convolution>().group;
  return {spread(s, dy, w, x, groups), correlate(s, x, dy, w, groups), channel_sums(dy)};
}

Exprs transposed_convolution_gradient(const GradCall& c) {
  const auto [x, w, dy] = std::tuple(c.x[0], c.x[1], c.dy[0]);
  const Sliding s(c, Slide::transposed);
  const int64_t groups = c.attributes.as<attr::Convolution>().group;
  return {collect(s, dy, w, x, groups), correlate(s, dy, x, w, groups), channel_sums(dy)};
}

// Of equal elements the first takes all, as in PyTorch.
Exprs max_pool_gradient(const GradCall& c) {
  Attributes window = c.attributes;
  window.set("storage_order", 0);
  const Expr places = emit("MaxPool", {c.x[0]}, window, {true, true})[1];
  const Expr dy = widened(c.dy[0]);
  const Expr zeros = emit("Expand", {dy.scalar(0), shape_of(c.x[0])});
  const Expr dx =
      emit("ScatterElements", {flat(zeros), flat(places), flat(dy)}, {{"reduction", "add"}});
  return {reshape_like(cast(dx, c.x[0]->dtype()), c.x[0])};
}

Exprs average_pool_gradient(const GradCall& c) {
  const auto [x, dy] = std::pair(c.x[0], c.dy[0]);
  const Sliding s(c, Slide::pooling);
  const Expr plane = emit("Expand", {x.scalar(1), as_planes(x, 1)});
  // What each window's sum was multiplied by. One that lies wholly in the padding has no gradient.
  const Expr inside = emit("Max", {collect(s, plane, unit_taps(s, x), dy, 1), x.scalar(1)});
  const Expr share = emit("AveragePool", {plane}, c.attributes) / inside;
  return {spread_over_windows(s, dy * share, x)};
}

// At a window of zeros it is 0, as in PyTorch.
Exprs lp_pool_gradient(const GradCall& c) {
  const Expr x = widened(c.x[0]), y = widened(c.y[0]);
  const Expr power = x.scalar(static_cast<double>(c.attributes.as<attr::LpPool>().p - 1));
  const Expr lengths = where(equal(y, y.scalar(0)), y.scalar(1), y);
  const Expr shares = widened(c.dy[0]) / emit("Pow", {lengths, power});
  const Expr slopes = emit("Sign", {x}) * emit("Pow", {emit("Abs", {x}), power});
  return {
      cast(slopes * spread_over_windows(Sliding(c, Slide::pooling), shares, x), c.x[0]->dtype())};
}

}  // namespace solder::ops
