#include "arena.h"

#include <algorithm>
#include <cstdint>
#include <map>

#include "solder/ir/error.h"

namespace solder {

ArenaLayout lay_out_arena(const std::vector<Lifetime>& buffers, size_t alignment) {
  struct Block {
    size_t end;
    size_t last;
  };
  ArenaLayout layout;
  std::map<size_t, Block> live;  // By offset.
  for (const Lifetime& buffer : buffers) {
    std::erase_if(live, [&](const auto& entry) { return entry.second.last < buffer.first; });
    const size_t bytes =
        (std::max<size_t>(buffer.bytes, 1) + alignment - 1) / alignment * alignment;
    // The smallest gap that fits, else the end.
    size_t best = SIZE_MAX;
    size_t best_gap = SIZE_MAX;
    size_t end = 0;
    for (const auto& [offset, block] : live) {
      if (const size_t gap = offset - end; gap >= bytes && gap < best_gap) {
        best = end;
        best_gap = gap;
      }
      end = block.end;
    }
    const size_t offset = std::min(best, end);
    if (bytes > SIZE_MAX / 2 - offset)
      fail("out of memory: a step needs more than can be addressed");
    live[offset] = {offset + bytes, buffer.last};
    layout.offsets.push_back(offset);
    layout.bytes = std::max(layout.bytes, offset + bytes);
  }
  return layout;
}

}  // namespace solder
