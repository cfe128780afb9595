#include "arena.h"

#include <algorithm>
#include <cstdint>
#include <map>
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

}  // namespace

ArenaLayout lay_out_arena(const std::vector<Lifetime>& buffers, size_t alignment) {
  ArenaLayout layout;
  Gaps gaps;
  std::multimap<size_t, std::pair<size_t, size_t>> live;  // Offset and bytes, by the last step.
  for (const Lifetime& buffer : buffers) {
    for (; !live.empty() && live.begin()->first < buffer.first; live.erase(live.begin()))
      gaps.give_back(live.begin()->second.first, live.begin()->second.second);
    const size_t bytes =
        (std::max<size_t>(buffer.bytes, 1) + alignment - 1) / alignment * alignment;
    live.insert({buffer.last, {layout.offsets.emplace_back(gaps.take(bytes)), bytes}});
    layout.bytes = std::max(layout.bytes, gaps.end());
  }
  return layout;
}

}  // namespace solder
