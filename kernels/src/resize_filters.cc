// Which elements of its input a Resize takes, and with what weights.
#include <algorithm>
#include <cmath>

#include "solder/ir/op_attributes.h"
#include "solder/ir/op_geometry.h"
#include "solder/kernels/filter.h"

namespace solder {
namespace {

constexpr const char* kCrops = "tf_crop_and_resize";

using Tap = FilterAxis::Tap;

/// Where in the input one element of the output lies.
double source_of(const std::string& mode, const ResizeAxis& axis, int64_t index) {
  const auto at = static_cast<double>(index);
  const auto in = static_cast<double>(axis.input);
  const auto out = static_cast<double>(axis.output);
  if (mode == "asymmetric") return at / axis.scale;
  if (mode == "align_corners") return out > 1 ? at * (in - 1) / (out - 1) : 0;
  if (mode == kCrops)
    return std::lerp(axis.start, axis.end, out > 1 ? at / (out - 1) : 0.5) * (in - 1);
  const double centred = (at + 0.5) / axis.scale - 0.5;
  if (mode == "half_pixel") return centred;
  if (mode == "tf_half_pixel_for_nn") return centred + 0.5;
  if (mode == "pytorch_half_pixel") return out > 1 ? centred : 0;
  if (mode == "half_pixel_symmetric") return centred + in / 2 * (1 - out / (in * axis.scale));
  fail("coordinate mode '{}' is not supported", mode);
}

/// A place that only rounding keeps off an element, or off the middle of two, is put there.
double snapped(const std::string& mode, const ResizeAxis& axis, double at) {
  const bool is_from_float32 = mode == kCrops || (axis.is_scale_rounded && mode != "align_corners");
  const double reach = mode == kCrops || mode == "half_pixel_symmetric"
                           ? static_cast<double>(axis.input)
                           : std::abs(at) + 1;
  const double mark = std::round(2 * at) / 2;
  return std::abs(at - mark) <= reach * (is_from_float32 ? 0x1p-24 : 0x1p-48) ? mark : at;
}

double nearest(const std::string& mode, double at) {
  if (mode == "floor") return std::floor(at);
  if (mode == "ceil") return std::ceil(at);
  return mode == "round_prefer_ceil" ? std::floor(at + 0.5) : std::ceil(at - 0.5);
}

double cubic(double d, double a) {
  return d <= 1 ? ((a + 2) * d - (a + 3)) * d * d + 1 : a * (((d - 5) * d + 8) * d - 4);
}

std::vector<Tap> taps_at(const attr::Resize& a, double at, double scale, int64_t size) {
  const auto inside = [&](int64_t index) { return std::clamp<int64_t>(index, 0, size - 1); };
  if (a.mode == "nearest") return {{inside(static_cast<int64_t>(nearest(a.nearest_mode, at))), 1}};
  const bool is_cubic = a.mode == "cubic";
  const double squeeze = a.antialias ? std::min(scale, 1.0) : 1;
  const double radius = (is_cubic ? 2 : 1) / squeeze;
  std::vector<Tap> taps;
  double total = 0;
  for (auto i = static_cast<int64_t>(std::floor(at - radius)) + 1;
       static_cast<double>(i) < at + radius; ++i) {
    const double distance = std::abs(static_cast<double>(i) - at) * squeeze;
    const double weight = is_cubic ? cubic(distance, a.cubic_coeff_a) : 1 - distance;
    if (weight == 0 || (a.exclude_outside && inside(i) != i)) continue;
    total += taps.emplace_back(inside(i), weight).weight;
  }
  for (Tap& tap : taps) tap.weight /= total;
  return taps;
}

FilterAxis filter_along(const attr::Resize& a, const ResizeAxis& axis, bool is_untouched) {
  if (axis.input == 0 && axis.output > 0) fail("it cannot fill an axis from an empty one");
  const std::string& mode = a.coordinate_transformation_mode;
  FilterAxis filter{axis.input, {0}, {}};
  for (int64_t i = 0; i < axis.output; ++i) {
    const double at =
        is_untouched ? static_cast<double>(i) : snapped(mode, axis, source_of(mode, axis, i));
    if (mode != kCrops || (at >= 0 && at <= static_cast<double>(axis.input - 1)))
      std::ranges::copy(taps_at(a, at, is_untouched ? 1 : axis.scale, axis.input),
                        std::back_inserter(filter.taps));
    filter.starts.push_back(std::ssize(filter.taps));
  }
  return filter;
}

}  // namespace

std::vector<FilterAxis> resize_filters(const Signature& resize) {
  const auto settings = resize.attributes.as<attr::Resize>();
  const std::vector<ResizeAxis> axes = resize_axes(resize);
  // As in PyTorch and ONNX Runtime, scales that change no size change nothing.
  const bool keeps_sizes =
      std::ranges::all_of(axes, [](const ResizeAxis& axis) { return axis.input == axis.output; });
  std::vector<FilterAxis> filters;
  for (const ResizeAxis& axis : axes) {
    const bool is_untouched = (axis.scale == 1 || keeps_sizes) && axis.start == 0 && axis.end == 1;
    filters.push_back(filter_along(settings, axis, is_untouched));
  }
  return filters;
}

}  // namespace solder
