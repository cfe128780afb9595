#include "arena.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "solder/ir/error.h"

namespace solder {
namespace {

/// Hands out the smallest gap that fits, or else the end.
class Gaps {
 public:
  size_t take(size_t bytes) {
    const auto best = by_size_.lower_bound({bytes, 0});
    if (best == by_size_.end()) {
      if (bytes > SIZE_MAX / 2 - end_)
        fail("out of memory: a step needs more than can be addressed");
      return std::exchange(end_, end_ + bytes);
    }
    const auto [size, offset] = *best;
    remove(by_offset_.find(offset));
    if (size > bytes) add(offset + bytes, size - bytes);
    return offset;
  }

  void give_back(size_t offset, size_t bytes) {
    size_t end = offset + bytes;
    if (const auto after = by_offset_.find(end); after != by_offset_.end()) end += remove(after);
    if (const auto before = by_offset_.lower_bound(offset);
        before != by_offset_.begin() &&
        std::prev(before)->first + std::prev(before)->second == offset)
      offset -= remove(std::prev(before));
    if (end == end_) {
      end_ = offset;
    } else {
      add(offset, end - offset);
    }
  }

  size_t end() const { return end_; }

 private:
  void add(size_t offset, size_t bytes) {
    by_offset_[offset] = bytes;
    by_size_.emplace(bytes, offset);
  }
  size_t remove(std::map<size_t, size_t>::iterator gap) {
    const auto [offset, bytes] = *gap;
    by_size_.erase({bytes, offset});
    by_offset_.erase(gap);
    return bytes;
  }

  std::map<size_t, size_t> by_offset_;
  std::set<std::pair<size_t, size_t>> by_size_;
  size_t end_ = 0;
};

/// Places each buffer as its step comes. It takes O(n log n), and may leave gaps that a later,
/// larger buffer cannot use.
ArenaLayout in_order_of_time(const std::vector<Lifetime>& buffers) {
  ArenaLayout layout;
  Gaps gaps;
  std::multimap<size_t, std::pair<size_t, size_t>> live;  // Offset and bytes, by the last step.
  for (const auto& [bytes, first, last] : buffers) {
    for (; !live.empty() && live.begin()->first < first; live.erase(live.begin()))
      gaps.give_back(live.begin()->second.first, live.begin()->second.second);
    live.insert({last, {layout.offsets.emplace_back(gaps.take(bytes)), bytes}});
    layout.bytes = std::max(layout.bytes, gaps.end());
  }
  return layout;
}

/// Places the largest buffer first, each as low as it can go. It takes O(n²).
ArenaLayout in_order_of_size(const std::vector<Lifetime>& buffers) {
  std::vector<size_t> order(buffers.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return buffers[i].bytes; });
  ArenaLayout layout{.offsets = std::vector<size_t>(buffers.size())};
  using Placed = std::pair<size_t, Lifetime>;
  std::vector<Placed> placed;  // By offset.
  for (const size_t i : order) {
    const Lifetime& buffer = buffers[i];
    size_t& offset = layout.offsets[i];
    for (const auto& [start, other] : placed) {
      if (start >= offset + buffer.bytes) break;
      if (other.first <= buffer.last && buffer.first <= other.last)
        offset = std::max(offset, start + other.bytes);
    }
    placed.emplace(std::ranges::upper_bound(placed, offset, {}, &Placed::first), offset, buffer);
    layout.bytes = std::max(layout.bytes, offset + buffer.bytes);
  }
  return layout;
}

}  // namespace

ArenaLayout lay_out_arena(std::vector<Lifetime> buffers, size_t alignment) {
  constexpr size_t kMostToSortBySize = 4096;
  for (Lifetime& buffer : buffers)
    buffer.bytes = (std::max<size_t>(buffer.bytes, 1) + alignment - 1) / alignment * alignment;
  ArenaLayout layout = in_order_of_time(buffers);
  if (buffers.size() > kMostToSortBySize) return layout;
  ArenaLayout other = in_order_of_size(buffers);
  return other.bytes < layout.bytes ? other : layout;
}

}  // namespace solder
