// Resize.
#include <algorithm>
#include <cmath>

#include "common.h"

namespace solder {
namespace {

constexpr size_t kRegion = 1;
constexpr size_t kScales = 2;
constexpr size_t kSizes = 3;

struct Stretch {
  Dim size;
  double scale = 1;  ///< Meaningful where the input's size is static.
};

Ints resized_axes(const Signature& call) {
  Ints axes = call.attributes.as<attr::Resize>().axes.value_or(ops::axis_range(0, call[0].rank()));
  for (int64_t& axis : axes) axis = wrap_axis(axis, call[0].rank());
  return axes;
}

std::vector<Stretch> stretches_of(const Signature& call) {
  const Type& x = call[0];
  std::vector<Stretch> all;
  for (const Dim& size : x.dims()) all.push_back({size});
  const Ints axes = resized_axes(call);
  const auto number = [](const Dim& dim) {
    return dim.is_static() ? static_cast<double>(dim.value()) : std::nan("");
  };
  const auto size = [](double value) {
    return value >= 0 && value < 0x1p53 ? Dim(static_cast<int64_t>(value)) : Dim::unknown();
  };
  // ONNX Runtime multiplies in float32 and ONNX's checker in float64: 10 · 0.7 is 7 or 6.
  const auto scaled = [&](const Dim& input, double scale, double rounding) {
    const float product = static_cast<float>(number(input)) * static_cast<float>(scale);
    const double result = std::floor(product + rounding);
    const bool is_agreed = result == std::floor(number(input) * scale + rounding);
    return is_agreed || call.attributes.has(kSettlesSizes) ? size(result) : Dim::unknown();
  };

  const std::optional<Shape> sizes = call.value(kSizes) ? ops::entries(call[kSizes]) : Shape{};
  const Tensor* scales = call.value(kScales) ? call.value(kScales)->constant() : nullptr;
  for (size_t i = 0; i < axes.size(); ++i) {
    const Dim& input = x.dim(axes[i]);
    Stretch& stretch = all[axes[i]] = {Dim::unknown(), std::nan("")};
    if (sizes && sizes->size() == axes.size()) {
      stretch = {ops::as_size((*sizes)[i]), number((*sizes)[i]) / number(input)};
    } else if (scales && scales->size() == std::ssize(axes)) {
      const double scale = stretch.scale = scales->at(static_cast<int64_t>(i));
      stretch.size = scale == std::floor(scale) ? input * size(scale) : scaled(input, scale, 0);
    }
  }
  const std::string& policy = call.attributes.as<attr::Resize>().keep_aspect_ratio_policy;
  if (policy == "stretch" || !call.value(kSizes) || axes.empty()) return all;
  double scale = all[axes[0]].scale;
  for (const int64_t axis : axes) {
    const double own = all[axis].scale;
    if (std::isnan(own) || (policy == "not_larger" ? own < scale : own > scale)) scale = own;
  }
  for (const int64_t axis : axes) all[axis] = {scaled(x.dim(axis), scale, 0.5), scale};
  return all;
}

Type resized_type(const Signature& call) {
  if (!call[0].shape) return {call[0].dtype};
  Shape shape;
  for (const Stretch& stretch : stretches_of(call)) shape.push_back(stretch.size);
  return {call[0].dtype, shape};
}

bool crops(const Attributes& resize) {
  return resize.as<attr::Resize>().coordinate_transformation_mode == "tf_crop_and_resize";
}

bool keeps_aspect_ratio(const Call& c) {
  return c.x[kSizes] && c.attributes.as<attr::Resize>().keep_aspect_ratio_policy != "stretch";
}

/// [output, input]: what each place along one of the `axes` is made of. Resizing the third axis of
/// a unit matrix [1, n, n, 1] tells that.
Expr weights_along(const GradCall& c, const Ints& axes, int64_t entry, DType dtype) {
  const auto [x, dy] = std::pair(c.x[0], c.dy[0]);
  const int64_t axis = axes[entry];
  const Expr places = ops::positions(ops::size_of(x, axis));
  const Expr unit = unsqueeze(cast(ops::equal(unsqueeze(places, {1}), places), dtype), {0, 3});
  // Where ONNX's checker knows no rank, it cannot tell how long a Slice of the sizes is.
  const auto pick = [&](Expr list, const Ints& at) { return emit("Gather", {list, x.ints(at)}); };
  Attributes attributes = c.attributes;
  attributes.erase("axes");
  Exprs operands = {unit, {}, {}, {}};
  if (keeps_aspect_ratio(c)) {
    // No size of the result tells the scale. The last axis stands for the one that decides it.
    const Expr given = pick(shape_of(x), axes), wanted = c.x[kSizes];
    const bool fits = c.attributes.as<attr::Resize>().keep_aspect_ratio_policy == "not_larger";
    const Expr decides = emit(fits ? "ArgMin" : "ArgMax",
                              {cast(wanted, DType::float32) / cast(given, DType::float32)});
    operands[0] = emit("Expand", {unit, emit("Gather", {given, decides})});
    operands[kSizes] = concat({pick(wanted, {entry}), emit("Gather", {wanted, decides})});
    attributes.set("axes", Ints{2, 3});
  } else if (c.x[kSizes]) {
    operands[kSizes] =
        concat({x.ints({1}), pick(shape_of(x), {axis}), pick(shape_of(dy), {axis}), x.ints({1})});
  } else {
    // Scales that change no size change nothing, so the last axis grows if any of the real ones
    // does.
    const Expr change = emit("ReduceMax", {emit("Abs", {shape_of(dy) - shape_of(x)})});
    const Expr last = 1 + cast(emit("Greater", {change, x.ints({0})}), DType::float32);
    operands[kScales] = concat({x.literal(Tensor::of(DType::float32, {2}, {1, 1})),
                                slice(c.x[kScales], 0, entry, entry + 1), last});
  }
  if (crops(c.attributes)) {
    // The other axes go from 0 to 1, which follow the region's starts and ends in this list.
    const Expr region = c.x[kRegion];
    const Expr all = concat({region, x.literal(Tensor::of(region->dtype(), {2}, {0, 1}))});
    const int64_t end = std::ssize(axes) + entry, zero = -2, one = -1;
    operands[kRegion] =
        pick(all, keeps_aspect_ratio(c) ? Ints{entry, zero, end, one}
                                        : Ints{zero, zero, entry, zero, one, one, end, one});
    attributes.set("extrapolation_value", 0.0);
  }
  const Expr resized = slice(emit("Resize", operands, attributes), 3, 0, 1);
  return transposed(emit("Squeeze", {resized, x.ints({0, 3})}));
}

Exprs resize_gradient(const GradCall& c) {
  const Expr x = c.x[0];
  const Tensor* scales = c.x[kSizes] ? nullptr : c.x[kScales]->constant();
  const Ints axes = resized_axes({values_of(c.x), c.attributes});
  Expr dx = ops::widened(c.dy[0]);
  for (int64_t entry = 0; entry < std::ssize(axes); ++entry) {
    const int64_t axis = axes[entry];
    const bool keeps_size = c.x[kSizes] ? x.type().dim(axis) == c.dy[0].type().dim(axis)
                                        : scales && scales->at(entry) == 1;
    if (keeps_size && !crops(c.attributes) && !keeps_aspect_ratio(c)) continue;
    Ints order = ops::axis_range(0, x.rank());
    std::swap(order[axis], order.back());
    dx = transpose(ops::matmul(transpose(dx, order), weights_along(c, axes, entry, dx->dtype())),
                   order);
  }
  return {cast(dx, x->dtype())};
}

}  // namespace

std::vector<ResizeAxis> resize_axes(const Signature& resize) {
  const bool has_scales = resize.value(kScales) && resize[kScales].sizes() != Ints{0};
  std::vector<ResizeAxis> all;
  for (const Stretch& stretch : stretches_of(resize)) {
    all.push_back({.input = resize[0].dim(std::ssize(all)).value(),
                   .output = stretch.size.value(),
                   .scale = stretch.scale,
                   .is_scale_rounded = has_scales});
  }
  if (!crops(resize.attributes)) return all;
  const Ints axes = resized_axes(resize);
  const Tensor* region = resize.value(kRegion) ? resize.value(kRegion)->constant() : nullptr;
  if (!region || region->size() != 2 * std::ssize(axes))
    fail("it needs a region with a start and an end for each of {} axes", axes.size());
  for (int64_t i = 0; i < std::ssize(axes); ++i) {
    all[axes[i]].start = region->at(i);
    all[axes[i]].end = region->at(std::ssize(axes) + i);
  }
  return all;
}

void ops::register_resize(Registry& registry) {
  register_op(registry, {.name = "Resize",
                         .inputs = {"x", "region?", "scales?", "sizes?"},
                         .defaults = Attributes::defaults<attr::Resize>(),
                         .infer = [](const Signature& call) { return Types{resized_type(call)}; },
                         .gradient = resize_gradient,
                         .static_inputs = {kRegion, kScales, kSizes}});
}

}  // namespace solder
