#pragma once

#include <array>

#include "machine.h"

namespace solder::cpu {

/// Calls `work(first, count)` on pieces of a flat array.
template <class Work>
Kernel flat(const Machine& machine, const Ints& sizes, const Work& work) {
  return [machine, work, size = element_count(sizes)] {
    machine.for_ranges(size, 1,
                       [&](int64_t begin, int64_t end, int64_t) { work(begin, end - begin); });
  };
}

/// A stretch of the innermost loop.
struct Run {
  static constexpr size_t kMostOperands = 10;

  int64_t first, count;  ///< In the order of the walk.
  std::array<int64_t, kMostOperands> offsets, steps;
};

/// Calls `work(run)` until the loops are done. Empty if they have too many operands.
template <class Work>
Kernel strided(const Machine& machine, const Loops& unmerged, const Work& work) {
  Loops loops = unmerged.merged();
  if (loops.strides.size() > Run::kMostOperands) return {};
  if (loops.sizes.size() == 1) {
    loops.sizes.insert(loops.sizes.begin(), 1);
    for (Ints& strides : loops.strides) strides.insert(strides.begin(), 0);
  }
  return flat(machine, loops.sizes, [loops, work](int64_t first, int64_t left) {
    const size_t outer = loops.sizes.size() - 2;
    const int64_t width = loops.sizes.back();
    Run run{first, 0};
    // Offsets take divisions to work out, so from one row to the next they are only advanced.
    for (int64_t rows_left = 0; left > 0; run.first += run.count, left -= run.count, --rows_left) {
      const bool starts_anew = rows_left == 0 || run.count != width;
      run.count = std::min(left, starts_anew ? width - run.first % width : width);
      if (starts_anew) rows_left = loops.sizes[outer] - run.first / width % loops.sizes[outer];
      for (size_t k = 0; k < loops.strides.size(); ++k) {
        run.offsets[k] = starts_anew ? offset_of(run.first, loops.sizes, loops.strides[k])
                                     : run.offsets[k] + loops.strides[k][outer];
        run.steps[k] = loops.strides[k].back();
      }
      work(run);
    }
  });
}

}  // namespace solder::cpu
