// The fourth stage of a plan: a place for each buffer, from its lifetime.
#pragma once

#include "schedule.h"

namespace solder {

struct Buffers {
  /// Drops the tasks whose results nothing reads. `carries` are the inputs that an output replaces
  /// after each step.
  Buffers(Schedule& schedule, std::vector<Carry> carries);

  size_t arena_bytes = 0;
  /// Offsets in the arena, of what tasks compute and of their scratch memory.
  std::unordered_map<const Value*, size_t> results;
  std::vector<std::pair<KernelContext::Binding*, size_t>> scratch;
  /// Scratch memory that takes the place of an input which is not read again.
  std::vector<std::pair<KernelContext::Binding*, Location>> successors;
  /// Next values that are written over their states.
  std::unordered_map<const Value*, const Value*> in_place;
  std::vector<Carry> copies;       ///< The others, which are copied when the tasks are done.
  size_t first_update = SIZE_MAX;  ///< The first task that overwrites a state.
  std::vector<size_t> live_bytes;  ///< Of the arena, during each task.
};

}  // namespace solder
