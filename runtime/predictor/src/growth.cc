#include "growth.h"

#include <algorithm>

#include "solder/passes/serving.h"

namespace solder {

std::optional<Growth> Growth::between(const RunSizes& before, const RunSizes& now, size_t cache) {
  const auto rank = [](const Ints& sizes) { return sizes.size(); };
  if (!std::ranges::equal(before, now, {}, rank, rank) || now[cache].size() != 4)
    return std::nullopt;
  Growth growth;
  growth.cache_ = cache;
  const int64_t length = growth.length_in(now);
  growth.rows_ = length - growth.length_in(before);
  if (growth.rows_ <= 0) return std::nullopt;
  for (size_t i = 0; i < now.size(); ++i) {
    std::vector<Axis>& axes = growth.axes_.emplace_back();
    for (size_t axis = 0; axis < now[i].size(); ++axis) {
      const int64_t size = now[i][axis], change = size - before[i][axis];
      if (change != 0 && change != growth.rows_) return std::nullopt;
      axes.push_back({change != 0, change != 0 ? size - length : size});
    }
  }
  return growth;
}

bool Growth::fits(const RunSizes& sizes) const {
  if (sizes[cache_].size() != 4) return false;
  const auto has_size = [length = length_in(sizes)](const Axis& axis, int64_t size) {
    return size == axis.size + (axis.grows ? length : 0);
  };
  return std::ranges::equal(axes_, sizes, [&](const std::vector<Axis>& axes, const Ints& given) {
    return std::ranges::equal(axes, given, has_size);
  });
}

int64_t Growth::length_in(const RunSizes& sizes) const {
  return sizes[cache_][GrowingCache::kAxis];
}

Shape Growth::shape_of(size_t input, const Dim& length) const {
  Shape shape;
  for (const auto& [grows, size] : axes_[input]) shape.push_back(grows ? length + size : Dim(size));
  return shape;
}

}  // namespace solder
