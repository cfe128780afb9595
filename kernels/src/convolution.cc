#include "solder/kernels/convolution.h"

#include "solder/ir/channels.h"
#include "solder/ir/gradient.h"
#include "solder/ir/op_attributes.h"

namespace solder {

std::optional<Convolution> Convolution::of(const Node& node) {
  constexpr size_t kMostAxes = 3;
  if (!node.attributes().has(kChannelsLast)) return std::nullopt;
  const Ints x = node.input(first_input(node))->type().sizes();
  const Ints w = node.input(first_input(node) + 1)->type().sizes();
  const int64_t groups = node.attributes().as<attr::Convolution>().group;
  const int64_t depth = node.attributes().has(kWeightsLast) ? w.back() : w[1];
  Convolution result{x[0], depth * groups, w[0], groups, window_of(node)};
  if (result.axes.size() > kMostAxes) return std::nullopt;
  if (node.def()->going_forward().name != "ConvTranspose") return result;
  for (WindowAxis& axis : result.axes) {
    std::swap(axis.input, axis.output);
    const int64_t overhang =
        (axis.output - 1) * axis.stride + axis.reach() - axis.before - axis.input;
    if (overhang <= -axis.stride) return std::nullopt;
    // Padding that no window reaches changes nothing, and even padding suits a library best.
    const bool may_be_even = overhang <= axis.before && axis.before < overhang + axis.stride;
    axis.after = may_be_even ? axis.before : std::max<int64_t>(overhang, 0);
  }
  return result;
}

Ints Convolution::each(int64_t WindowAxis::* member) const {
  Ints numbers;
  for (const WindowAxis& axis : axes) numbers.push_back(axis.*member);
  return numbers;
}

Ints Convolution::sizes(int64_t first, int64_t second, int64_t WindowAxis::* member) const {
  Ints numbers = each(member);
  numbers.insert(numbers.begin(), {first, second});
  return numbers;
}

double Convolution::flops() const {
  return 2 * static_cast<double>(batch * element_count(each(&WindowAxis::output))) *
         static_cast<double>(element_count(weights()));
}

}  // namespace solder
