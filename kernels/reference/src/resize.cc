// Resize, as a filter along one axis after another.
#include <cmath>

#include "elements.h"
#include "solder/ir/op_attributes.h"
#include "solder/kernels/filter.h"

namespace solder::reference {
namespace {

/// Gives the nearest integer that an integer type holds: a cubic filter overshoots.
std::function<double(double)> rounding_for(DType dtype) {
  if (is_float(dtype)) return std::identity();
  const bool is_signed = round_to(dtype, -1) == -1;
  const double limit = std::ldexp(1.0, bits(dtype) - (is_signed ? 1 : 0));
  return [=](double x) { return std::clamp(std::nearbyint(x), is_signed ? -limit : 0, limit - 1); };
}

Kernel resize(KernelContext& context) {
  if (!is_all_numeric(context.node())) return {};
  const Ints in = context.input_sizes(0);
  const Ints out = context.output_sizes();
  const auto settings = context.attributes().as<attr::Resize>();
  const std::vector<FilterAxis> filters = resize_filters(signature_of(context.node()));
  return [=, x = Reader<double>(context, 0), y = Writer(context), strides = dense_strides(out),
          rounded = rounding_for(context.output_type().dtype),
          beyond = static_cast<double>(settings.extrapolation_value)] {
    for (int64_t i = 0, count = element_count(out); i < count; ++i) {
      bool is_inside = true;
      const auto sample = [&](const auto& self, size_t axis, int64_t offset) -> double {
        if (axis == in.size()) return x[offset];
        const std::span taps = filters[axis].taps_of(i / strides[axis] % out[axis]);
        is_inside = is_inside && !taps.empty();
        double total = 0;
        for (const FilterAxis::Tap& tap : taps)
          total += tap.weight * self(self, axis + 1, offset * in[axis] + tap.index);
        return total;
      };
      const double value = sample(sample, 0, 0);
      y.set(i, rounded(is_inside ? value : beyond));
    }
  };
}

}  // namespace

void add_resize_kernel(KernelTable& table) { table.add("Resize", resize); }

}  // namespace solder::reference
