// Resize, as a filter along one axis after another.
#include <cmath>

#include "elements.h"
#include "solder/ir/op_geometry.h"

namespace solder::reference {
namespace {

struct Tap {
  int64_t index;
  double weight;
};

/// Where in the input one element of the output lies.
double source_of(const std::string& mode, double at, double scale, double in, double out) {
  if (mode == "asymmetric") return at / scale;
  if (mode == "align_corners") return in * scale == 1 ? 0 : at * (in - 1) / (in * scale - 1);
  const double centred = (at + 0.5) / scale - 0.5;
  if (mode == "half_pixel") return centred;
  if (mode == "pytorch_half_pixel") return out > 1 ? centred : 0;
  if (mode == "half_pixel_symmetric") return centred + in / 2 * (1 - out / (in * scale));
  fail("coordinate mode '{}' is not supported", mode);
}

double nearest(const std::string& mode, double at) {
  if (mode == "floor") return std::floor(at);
  if (mode == "ceil") return std::ceil(at);
  return mode == "round_prefer_ceil" ? std::floor(at + 0.5) : std::ceil(at - 0.5);
}

double cubic(double d, double a) {
  return d <= 1 ? ((a + 2) * d - (a + 3)) * d * d + 1 : a * (((d - 5) * d + 8) * d - 4);
}

std::vector<Tap> taps_at(const Attributes& a, double at, double scale, int64_t size) {
  const auto inside = [&](int64_t index) { return std::clamp<int64_t>(index, 0, size - 1); };
  if (a.text("mode") == "nearest")
    return {{inside(static_cast<int64_t>(nearest(a.text("nearest_mode"), at))), 1}};
  const bool is_cubic = a.text("mode") == "cubic";
  const double squeeze = a.flag("antialias") ? std::min(scale, 1.0) : 1;
  const double radius = (is_cubic ? 2 : 1) / squeeze;
  std::vector<Tap> taps;
  double total = 0;
  for (auto i = static_cast<int64_t>(std::floor(at - radius)) + 1;
       static_cast<double>(i) < at + radius; ++i) {
    const double distance = std::abs(static_cast<double>(i) - at) * squeeze;
    const double weight = is_cubic ? cubic(distance, a.real("cubic_coeff_a")) : 1 - distance;
    if (weight == 0 || (a.flag("exclude_outside") && inside(i) != i)) continue;
    total += taps.emplace_back(inside(i), weight).weight;
  }
  for (Tap& tap : taps) tap.weight /= total;
  return taps;
}

/// For each axis and each place along it in the output, what it is made of.
using Filters = std::vector<std::vector<std::vector<Tap>>>;

Kernel resize(KernelContext& context) {
  if (!is_all_numeric(context.node())) return {};
  const Ints in = context.input_sizes(0);
  const Ints out = context.output_sizes();
  const std::vector<double> scales = resize_scales(signature_of(context.node()));
  Filters filters(in.size());
  for (size_t axis = 0; axis < in.size(); ++axis) {
    if (in[axis] == 0 && out[axis] > 0) fail("it cannot fill an axis from an empty one");
    for (int64_t i = 0; i < out[axis]; ++i) {
      const double at = source_of(context.attributes().text("coordinate_transformation_mode"),
                                  static_cast<double>(i), scales[axis],
                                  static_cast<double>(in[axis]), static_cast<double>(out[axis]));
      filters[axis].push_back(taps_at(context.attributes(), at, scales[axis], in[axis]));
    }
  }
  return [=, x = Reader<double>(context, 0), y = Writer(context), strides = dense_strides(out)] {
    for (int64_t i = 0, count = element_count(out); i < count; ++i) {
      const auto sample = [&](const auto& self, size_t axis, int64_t offset) -> double {
        if (axis == in.size()) return x[offset];
        double total = 0;
        for (const Tap& tap : filters[axis][i / strides[axis] % out[axis]])
          total += tap.weight * self(self, axis + 1, offset * in[axis] + tap.index);
        return total;
      };
      y.set(i, sample(sample, 0, 0));
    }
  };
}

}  // namespace

void add_resize_kernel(KernelTable& table) { table.add("Resize", resize); }

}  // namespace solder::reference
