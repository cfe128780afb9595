// How a generated kernel's threads share out a tape.
#pragma once

#include "solder/kernels/tape.h"

namespace solder::cuda {

/// How a chunk of columns lies in memory.
enum class Lie : uint8_t { dense, repeated, scattered };
Lie lie_of(const Access& access, int width);

/// The prelude says what these mean. All but `lines` and `strips` go into the kernel's text, so
/// they depend on no size that an input may change, unless it changes by a great deal.
struct Grid {
  int width = 1, team = 1, teams = 1, held = 0;
  bool has_strips = false;
  bool has_long_indices = false;
  int64_t lines = 1, strips = 1;  ///< Blocks down the rows, and along them.

  /// With `blocks_each`, there are at most so many for each multiprocessor. That changes no text.
  static Grid of(const Tape& tape, int multiprocessors, std::optional<int> blocks_each = {});

  int threads() const { return team * teams; }
  int64_t blocks() const { return lines * strips; }
};

}  // namespace solder::cuda
