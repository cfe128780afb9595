#include "solder/kernels/access.h"

#include <algorithm>
#include <cstdlib>
#include <ranges>

namespace solder {
namespace {

/// Shares digits out among the axes of a dense tensor.
class AxisTracker {
 public:
  AxisTracker(const Digits& axes, int64_t offset) {
    int64_t span = 1;
    for (const Digit& axis : std::views::reverse(axes)) {
      const int64_t index = offset / span % axis.size;
      axes_.push_back({axis, span, index, index});
      start_ += index * axis.stride;
      span *= axis.size;
    }
  }

  std::optional<Digits> follow(const Digits& digits) {
    Digits result;
    for (const Digit& digit : std::views::reverse(digits)) {
      if (!follow(digit, result)) return std::nullopt;
    }
    std::ranges::reverse(result);
    return merged(result);
  }

  int64_t start() const { return start_; }
  /// Whether the digits together may run off one axis into the next.
  bool carries() const {
    return std::ranges::any_of(axes_, [](const Axis& a) { return a.low < 0 || a.high >= a.size; });
  }

 private:
  struct Axis : Digit {
    int64_t span;       // Its stride in the dense tensor.
    int64_t low, high;  // The indices that are reached.
  };

  // A digit that spans several axes is split where they meet.
  bool follow(Digit digit, Digits& fastest_first) {
    if (digit.stride == 0) {
      fastest_first.push_back(digit);
      return true;
    }
    for (Axis& axis : axes_) {
      if (std::abs(digit.stride) >= axis.span * axis.size) continue;
      if (digit.stride % axis.span != 0) return false;
      const int64_t step = digit.stride / axis.span;
      const bool fits = (digit.size - 1) * std::abs(step) < axis.size;
      const int64_t size = fits ? digit.size : axis.size / std::abs(step);
      if (!fits && (axis.size % step != 0 || digit.size % size != 0)) return false;
      fastest_first.push_back({size, step * axis.stride, fits ? digit.is_fixed : axis.is_fixed});
      (step < 0 ? axis.low : axis.high) += (size - 1) * step;
      if (fits) return true;
      digit = {digit.size / size, digit.stride * size, digit.is_fixed && axis.is_fixed};
    }
    return false;
  }

  std::vector<Axis> axes_;  // The fastest first.
  int64_t start_ = 0;
};

}  // namespace

Digits merged(const Digits& digits) {
  Digits result;
  for (const Digit& digit : digits) {
    if (digit.size == 1) continue;
    if (result.empty() || result.back().stride != digit.stride * digit.size) {
      result.push_back(digit);
    } else {
      Digit& last = result.back();
      last = {last.size * digit.size, digit.stride, last.is_fixed && digit.is_fixed};
    }
  }
  return result;
}

int64_t count_of(const Digits& digits) {
  int64_t count = 1;
  for (const Digit& digit : digits) count *= digit.size;
  return count;
}

bool moves(const Digits& digits) {
  return std::ranges::any_of(digits, [](const Digit& digit) { return digit.stride != 0; });
}

std::pair<int64_t, int64_t> Access::range() const {
  std::pair range(offset, offset);
  for (const Digits* digits : {&rows, &columns}) {
    for (const Digit& digit : *digits)
      (digit.stride < 0 ? range.first : range.second) += (digit.size - 1) * digit.stride;
  }
  return range;
}

int64_t Access::elements() const {
  int64_t count = 1;
  for (const Digits* digits : {&rows, &columns}) {
    for (const Digit& digit : *digits) count *= digit.stride == 0 ? 1 : digit.size;
  }
  return count;
}

std::optional<Access> Access::through(const Digits& axes, int64_t start) const {
  AxisTracker tracker(merged(axes), offset);
  std::optional<Digits> new_rows = tracker.follow(rows);
  std::optional<Digits> new_columns = tracker.follow(columns);
  if (!new_rows || !new_columns || tracker.carries()) return std::nullopt;
  return Access{*std::move(new_rows), *std::move(new_columns), start + tracker.start()};
}

}  // namespace solder
