// Resize.
#include <algorithm>
#include <cmath>

#include "ops/common.h"

namespace solder {
namespace {

constexpr size_t kScales = 2;
constexpr size_t kSizes = 3;

struct Stretch {
  Dim size;
  double scale = 1;  ///< Meaningful where the input's size is static.
};

std::vector<Stretch> stretches_of(const Signature& call) {
  const Type& x = call[0];
  std::vector<Stretch> all;
  for (const Dim& size : x.dims()) all.push_back({size});
  Ints axes = call.attributes.get_or("axes", ops::axis_range(0, x.rank()));
  for (int64_t& axis : axes) axis = wrap_axis(axis, x.rank());
  const auto number = [](const Dim& dim) {
    return dim.is_static() ? static_cast<double>(dim.value()) : std::nan("");
  };
  const auto size = [](double value) {
    return value >= 0 && value < 0x1p53 ? Dim(static_cast<int64_t>(value)) : Dim::unknown();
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
      stretch.size = scale == std::floor(scale)
                         ? input * size(scale)
                         : size(std::floor(static_cast<float>(number(input) * scale)));
    }
  }
  const std::string& policy = call.attributes.text("keep_aspect_ratio_policy");
  if (policy == "stretch" || !call.value(kSizes) || axes.empty()) return all;
  double scale = all[axes[0]].scale;
  for (const int64_t axis : axes) {
    const double own = all[axis].scale;
    if (std::isnan(own) || (policy == "not_larger" ? own < scale : own > scale)) scale = own;
  }
  for (const int64_t axis : axes)
    all[axis] = {size(std::floor(number(x.dim(axis)) * scale + 0.5)), scale};
  return all;
}

Type resized_type(const Signature& call) {
  if (!call[0].shape) return {call[0].dtype};
  Shape shape;
  for (const Stretch& stretch : stretches_of(call)) shape.push_back(stretch.size);
  return {call[0].dtype, shape};
}

}  // namespace

std::vector<double> resize_scales(const Signature& resize) {
  std::vector<double> scales;
  for (const Stretch& stretch : stretches_of(resize)) scales.push_back(stretch.scale);
  return scales;
}

void ops::register_resize(Registry& registry) {
  register_op(registry, {.name = "Resize",
                         .inputs = {"x", "region?", "scales?", "sizes?"},
                         .defaults = {{"antialias", 0},
                                      {"coordinate_transformation_mode", "half_pixel"},
                                      {"cubic_coeff_a", -0.75},
                                      {"exclude_outside", 0},
                                      {"extrapolation_value", 0.0},
                                      {"keep_aspect_ratio_policy", "stretch"},
                                      {"mode", "nearest"},
                                      {"nearest_mode", "round_prefer_floor"}},
                         .infer = [](const Signature& call) { return Types{resized_type(call)}; },
                         .static_inputs = {kScales, kSizes}});
}

}  // namespace solder
