// Ops that read an image between its pixels, at places that the data gives.
#include <algorithm>

#include "patches.h"
#include "solder/ir/detection_ops.h"

namespace solder::ops {
namespace {

struct Sampling {
  std::string mode = "linear";
  std::string padding_mode = "zeros";
  bool align_corners = false;
  void each(auto field) {
    field("mode", mode);
    field("padding_mode", padding_mode);
    field("align_corners", align_corners);
  }
};

/// One of the pixels along an axis that a place takes from.
struct PixelTap {
  Expr index;
  Expr weight;     ///< Absent for the nearest.
  Expr is_inside;  ///< Absent unless the padding is zeros.
};

/// Keys's kernel with a = -0.75, for the four pixels around a place.
Exprs cubic_weights(Expr t) {
  const auto inner = [](Expr d) { return (1.25 * d - 2.25) * d * d + 1; };
  const auto outer = [](Expr d) { return ((-0.75 * d + 3.75) * d - 6) * d + 3; };
  return {outer(t + 1), inner(t), inner(1 - t), outer(2 - t)};
}

PixelTap padded_tap(Expr index, Expr weight, Expr size, const Sampling& a) {
  if (a.padding_mode == "zeros") return {index, weight, is_within(index, size)};
  if (a.padding_mode == "border") return {emit("Clip", {index, index.scalar(0), size - 1}), weight};
  if (a.padding_mode != "reflection") fail("there is no padding_mode '{}'", a.padding_mode);
  const Expr period = a.align_corners ? emit("Max", {2 * size - 2, size.scalar(1)}) : 2 * size;
  const Expr at = emit("Mod", {index, period});
  return {emit("Min", {at, (a.align_corners ? period : period - 1) - at}), weight};
}

std::vector<PixelTap> pixel_taps(Expr place, Expr size, const Sampling& a, DType weights_type) {
  constexpr double kFarthest = 0x1p30;
  place = emit("Clip", {place, place.scalar(-kFarthest), place.scalar(kFarthest)});
  if (a.mode == "nearest")
    return {padded_tap(cast(emit("Round", {place}), DType::int64), {}, size, a)};
  if (a.mode != "linear" && a.mode != "cubic") fail("there is no mode '{}'", a.mode);
  if (!is_float(weights_type)) fail("interpolating {} is not supported", weights_type);
  const Expr floor = emit("Floor", {place});
  Expr t = cast(place - floor, weights_type);
  const Expr below = cast(floor, DType::int64);
  if (a.mode == "linear" && a.padding_mode != "zeros") {
    // As in PyTorch, a place right on an outer pixel has no slope. That changes no value.
    const Expr pixel = padded_tap(below, {}, size, a).index;
    const Expr is_outer = emit("Or", {equal(pixel, pixel.scalar(0)), equal(pixel, size - 1)});
    t = where(both(is_outer, equal(place, floor)), t.scalar(0), t);
  }
  double step = a.mode == "cubic" ? -1 : 0;
  std::vector<PixelTap> taps;
  for (const Expr& weight : a.mode == "cubic" ? cubic_weights(t) : Exprs{1 - t, t})
    taps.push_back(padded_tap(below + step++, weight, size, a));
  return taps;
}

/// Reads all channels of a pixel at once, from an image with its channels last.
class Sampler {
 public:
  /// `x` is [batch, channels, spatial...]. `places` has [batch, points] for each spatial axis.
  Sampler(Expr x, const Exprs& places, const Sampling& a) : x_(x) {
    constexpr size_t kMostAxes = 5;
    if (places.size() > kMostAxes) fail("more than {} spatial axes are not supported", kMostAxes);
    Ints order = axis_range(0, x.rank());
    std::rotate(order.begin() + 1, order.begin() + 2, order.end());
    pixels_ = emit("Flatten", {transpose(x, order)}, {{"axis", x.rank() - 1}});
    if (a.padding_mode == "zeros") pixels_ = emit("Pad", {pixels_, x.ints({0, 0, 1, 0})});
    for (int64_t i = 0; i < std::ssize(places); ++i)
      taps_.push_back(pixel_taps(places[i], size_of(x, i + 2), a, x->dtype()));
  }

  /// [batch, points, channels]
  Expr samples() const { return blend(0, unsqueeze(positions(size_of(x_, 0)), {1}), {}); }

 private:
  Expr blend(int64_t axis, Expr pixel, Expr is_inside) const {
    if (axis == std::ssize(taps_))
      return emit("Gather",
                  {pixels_, is_inside ? where(is_inside, pixel, size_of(pixels_, 0) - 1) : pixel});
    const Expr first = pixel * size_of(x_, axis + 2);
    Exprs terms;
    for (const PixelTap& tap : taps_[axis]) {
      const Expr term = blend(axis + 1, first + tap.index,
                              is_inside ? both(is_inside, tap.is_inside) : tap.is_inside);
      terms.push_back(tap.weight ? term * unsqueeze(tap.weight, {2}) : term);
    }
    return sum_terms(terms, {});
  }

  Expr x_, pixels_;
  std::vector<std::vector<PixelTap>> taps_;
};

Types infer_grid_sample(const Signature& call) {
  const Type& x = call[0];
  const Type& grid = call[1];
  if (!x.shape || !grid.shape) return {{x.dtype}};
  if (x.rank() < 3 || grid.rank() != x.rank() || contradict(grid.dim(-1), x.rank() - 2) ||
      contradict(grid.dim(0), x.dim(0)))
    fail("{} is no grid for {}", grid, x);
  Shape shape = {x.dim(0), x.dim(1)};
  shape.insert(shape.end(), grid.dims().begin() + 1, grid.dims().end() - 1);
  return {{x.dtype, shape}};
}

Exprs decompose_grid_sample(const Call& c) {
  const auto a = c.attributes.as<Sampling>();
  const Expr x = widened(c.x[0]), grid = widened(c.x[1]);
  const int64_t rank = x.rank();
  Exprs places;
  for (int64_t axis = 2; axis < rank; ++axis) {
    // The grid lists the last axis first, and runs from -1 to 1.
    const Expr along = emit("Flatten", {slice(grid, -1, rank - 1 - axis, rank - axis)}) + 1;
    const Expr size = cast(size_of(x, axis), grid->dtype());
    places.push_back(a.align_corners ? along / 2 * (size - 1) : (along * size - 1) / 2);
  }
  const Expr y = transposed(Sampler(x, places, a).samples());
  return {cast(with_shape(y, {sizes_of(x, 0, 2), sizes_of(grid, 1, rank - 1)}), c.x[0]->dtype())};
}

// It samples the pixels under each tap of the kernel, and a product does the rest.
Exprs decompose_deformable_convolution(const Call& c) {
  const Expr x = widened(c.x[0]), w = widened(c.x[1]), offsets = widened(c.x[2]);
  const int64_t rank = x.rank(), axes = rank - 2;
  const auto number = [&](const char* name) {
    const auto given = c.attributes.get_or<int64_t>(name, 1);
    if (given < 1) fail("'{}' is {}", name, given);
    return x.ints({given});
  };
  const Expr groups = number("group"), offset_groups = number("offset_group");
  const Expr batch = sizes_of(x, 0, 1), channels = sizes_of(x, 1, 2), filters = sizes_of(w, 0, 1);
  const Expr images = batch * offset_groups, depth = channels / offset_groups;
  const Patches patches(c.attributes, sizes_of(x, 2, rank), sizes_of(w, 2, rank));
  const Expr taps = product_of(sizes_of(w, 2, rank)), points = product_of(patches.counts());
  const Expr moves = with_shape(offsets, {images, taps, x.ints({axes}), points});
  Exprs places;
  for (int64_t i = 0; i < axes; ++i) {
    const Expr usual = patches.places(i);
    places.push_back(
        emit("Flatten", {slice(moves, 2, i, i + 1) + unsqueeze(cast(usual, x->dtype()), {1})}));
  }
  Expr columns = transposed(
      Sampler(with_shape(x, {images, depth, sizes_of(x, 2, rank)}), places, {}).samples());
  if (c.x[4]) columns = columns * with_shape(widened(c.x[4]), {images, x.ints({1}), taps * points});
  const Expr inner = channels / groups * taps;
  Expr y = matmul(with_shape(w, {groups, filters / groups, inner}),
                  with_shape(columns, {batch, groups, inner, points}));
  y = with_shape(y, {batch, filters, patches.counts()});
  return {cast(c.x[3] ? y + along_axis(widened(c.x[3]), 1, rank) : y, c.x[0]->dtype())};
}

Types infer_roi_align(const Signature& call) {
  const auto a = call.attributes.as<attr::RoiAlign>();
  require_rank(call, 0, 4);
  require_type(call, 1, {call[0].dtype, Shape{dim_or_unknown(call[2], 0), 4}});
  require_rank(call, 2, 1);
  return {{call[0].dtype, Shape{dim_or_unknown(call[1], 0), dim_or_unknown(call[0], 1),
                                as_size(a.output_height), as_size(a.output_width)}}};
}

/// [boxes, pixels, bins]: how much each bin takes of each row or column. The op itself tells that,
/// from an image that is one pixel wide and has a channel for each row.
Expr roi_shares(const GradCall& c, int64_t axis) {
  const auto a = c.attributes.as<attr::RoiAlign>();
  const Expr boxes = widened(c.x[1]);
  const Expr pixels = positions(size_of(c.x[0], axis));
  const Expr image = unsqueeze(cast(equal(pixels, unsqueeze(pixels, {1})), boxes->dtype()), {0, 3});
  const int64_t first = axis == 2 ? 1 : 0;
  const Expr start = slice(boxes, 1, first, first + 1), end = slice(boxes, 1, first + 2, first + 3);
  const Expr left = full_like(start, 0.25 / a.spatial_scale);
  Attributes narrow = c.attributes;
  narrow.set("output_height", axis == 2 ? a.output_height : a.output_width);
  narrow.set("output_width", 1);
  const Expr shares =
      emit("RoiAlign", {image, concat({left, start, left * 2, end}, 1), c.x[2] * 0}, narrow);
  return emit("Squeeze", {shares, shares.ints({3})});
}

// As in PyTorch, the boxes count as constants.
Exprs roi_align_gradient(const GradCall& c) {
  if (c.attributes.as<attr::RoiAlign>().mode != "avg") fail("only mode 'avg' has a gradient");
  const Expr x = c.x[0], dy = widened(c.dy[0]);
  const Expr is_its_image = equal(unsqueeze(positions(size_of(x, 0)), {1}), c.x[2]);
  // [batch, height, boxes, bins] and [channels, boxes, bins, width]
  const Expr rows =
      unsqueeze(cast(is_its_image, dy->dtype()), {1, 3}) * transpose(roi_shares(c, 2), {1, 0, 2});
  const Expr spread = matmul(transpose(dy, {1, 0, 2, 3}), transposed(roi_shares(c, 3)));
  const Expr bins = sizes_of(dy, 0, 1) * sizes_of(dy, 2, 3);
  const Expr dx =
      matmul(with_shape(rows, {sizes_of(x, 0, 1), x.ints({1}), sizes_of(x, 2, 3), bins}),
             with_shape(spread, {sizes_of(x, 1, 2), bins, sizes_of(x, 3, 4)}));
  return {cast(dx, x->dtype()), full_like(c.x[1], 0)};
}

}  // namespace

void register_sampling(Registry& registry) {
  register_op(registry, {.name = "GridSample",
                         .since = 16,
                         .inputs = {"x", "grid"},
                         .defaults = Attributes::defaults<Sampling>(),
                         .infer = infer_grid_sample,
                         .decompose = decompose_grid_sample});
  register_composite(registry, {.name = "DeformConv",
                                .since = 19,
                                .inputs = {"x", "w", "offsets", "b?", "mask?"},
                                .decompose = decompose_deformable_convolution});
  register_op(registry, {.name = "RoiAlign",
                         .inputs = {"x", "boxes", "images"},
                         .defaults = Attributes::defaults<attr::RoiAlign>(),
                         .infer = infer_roi_align,
                         .gradient = roi_align_gradient});
}

}  // namespace solder::ops
