#pragma once

#include <cstddef>
#include <vector>

namespace solder {

/// A buffer that is needed from step `first` through step `last`.
struct Lifetime {
  size_t bytes = 0;
  size_t first = 0;
  size_t last = 0;
};

struct ArenaLayout {
  std::vector<size_t> offsets;
  size_t bytes = 0;
};

/// Places buffers so that no two overlap in both time and space. `buffers` is sorted by `first`.
ArenaLayout lay_out_arena(std::vector<Lifetime> buffers, size_t alignment);

}  // namespace solder
