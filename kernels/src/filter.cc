#include "solder/kernels/filter.h"

#include <algorithm>
#include <numeric>

#include "solder/ir/gradient.h"
#include "solder/ir/op_attributes.h"
#include "solder/ir/op_geometry.h"

namespace solder {
namespace {

constexpr int64_t kMostTaps = 1 << 26;

bool has_an_idle_place(const FilterAxis& axis) {
  return std::ranges::adjacent_find(axis.starts) != axis.starts.end();
}

/// From its outputs back to its inputs.
FilterAxis reversed(const FilterAxis& axis) {
  FilterAxis back{axis.output(), Ints(axis.input + 1), axis.taps};
  for (const FilterAxis::Tap& tap : axis.taps) ++back.starts[tap.index + 1];
  std::partial_sum(back.starts.begin(), back.starts.end(), back.starts.begin());
  Ints ends = back.starts;
  for (int64_t place = 0; place < axis.output(); ++place) {
    for (const auto& [index, weight] : axis.taps_of(place))
      back.taps[ends[index]++] = {place, weight};
  }
  return back;
}

FilterAxis mean_along(const WindowAxis& window, bool counts_pads) {
  FilterAxis axis{window.input, {0}, {}};
  for (int64_t place = 0; place < window.output; ++place) {
    const int64_t first = place * window.stride - window.before;
    const int64_t end = std::min(first + window.reach(), window.input + window.after);
    const int64_t last = std::min(first + window.reach(), window.input);
    for (int64_t at = first; at < last; at += window.dilation) {
      if (at >= 0) axis.taps.push_back({at, 0});
    }
    const std::span own = std::span(axis.taps).subspan(axis.starts.back());
    const int64_t count =
        counts_pads ? (end - first + window.dilation - 1) / window.dilation : std::ssize(own);
    for (FilterAxis::Tap& tap : own) tap.weight = 1 / static_cast<double>(count);
    axis.starts.push_back(std::ssize(axis.taps));
  }
  return axis;
}

std::optional<Filter> along(Filter filter, std::span<const FilterAxis> axes) {
  const auto is_too_long = [](const FilterAxis& axis) {
    return std::max(axis.input, std::ssize(axis.taps)) > kMostTaps;
  };
  if (axes.size() > filter.axes.size() || std::ranges::any_of(axes, is_too_long))
    return std::nullopt;
  std::ranges::copy_backward(axes, filter.axes.end());
  return filter;
}

std::optional<Filter> of_resize(const Signature& call) {
  const std::vector<FilterAxis> all = resize_filters(call);
  if (std::ranges::any_of(all, has_an_idle_place)) return std::nullopt;
  Filter filter;
  std::span axes = all;
  for (; !axes.empty() && axes.back().is_identity(); axes = axes.first(axes.size() - 1))
    filter.inner *= axes.back().input;
  for (; !axes.empty() && axes.front().is_identity(); axes = axes.subspan(1))
    filter.outer *= axes.front().input;
  return along(filter, axes);
}

std::optional<Filter> of_pooling(const OpDef& def, const Signature& call, bool goes_back) {
  const bool averages = def.name == "AveragePool";
  const bool counts_pads = call.attributes.as<attr::AveragePool>().count_include_pad;
  std::vector<FilterAxis> axes;
  for (const WindowAxis& window : window_of(def, call)) {
    if (window.output > kMostTaps / window.kernel) return std::nullopt;
    axes.push_back(mean_along(window, counts_pads));
  }
  // The mean of nothing is NaN, which no sum gives.
  if (averages && !counts_pads && !goes_back && std::ranges::any_of(axes, has_an_idle_place))
    return std::nullopt;
  const Ints sizes = call[0].sizes();
  const bool has_channels_last = call.attributes.has(kChannelsLast);
  return along({.kind = averages ? Filter::Kind::sum : Filter::Kind::max,
                .outer = sizes[0] * (has_channels_last ? 1 : sizes[1]),
                .inner = has_channels_last ? sizes.back() : 1},
               axes);
}

}  // namespace

bool FilterAxis::is_identity() const {
  for (int64_t place = 0; place < output(); ++place) {
    const std::span own = taps_of(place);
    if (own.size() != 1 || own[0].index != place || own[0].weight != 1) return false;
  }
  return output() == input;
}

std::optional<Filter> Filter::of(const OpDef& def, const Signature& call, size_t result) {
  const OpDef& forward = def.going_forward();
  const bool goes_back = def.forward != nullptr;
  Signature own = call;
  if (goes_back) own.inputs = call.inputs.subspan(GradLayout::of(forward, call.attributes).x());
  if (!call.value(0) || element_count(own[0].sizes()) == 0 || element_count(call[0].sizes()) == 0)
    return std::nullopt;
  std::optional<Filter> filter =
      forward.name == "Resize" ? of_resize(own) : of_pooling(forward, own, goes_back);
  if (!filter) return std::nullopt;
  if (filter->kind == Kind::max && (goes_back || result == 1)) {
    if (call.attributes.as<attr::MaxPool>().storage_order ||
        (goes_back && !call.value(kPlacesOfMaxima)))
      return std::nullopt;
    filter->kind = goes_back ? Kind::routed : Kind::place;
  }
  if (goes_back) std::ranges::transform(filter->axes, filter->axes.begin(), reversed);
  return filter;
}

int64_t Filter::elements_read() const {
  int64_t count = outer * inner;
  for (const FilterAxis& axis : axes) {
    Slots is_read(axis.input);
    for (const FilterAxis::Tap& tap : axis.taps) is_read[tap.index] = true;
    count *= std::ranges::count(is_read, true);
  }
  return count;
}

bool is_filter(const Node& node) {
  const std::string& op = node.def()->going_forward().name;
  return op == "MaxPool" || op == "AveragePool" || op == "Resize";
}

}  // namespace solder
