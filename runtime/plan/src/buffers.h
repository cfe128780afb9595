// The fourth stage of a plan: a place for each buffer, from its lifetime.
#pragma once

#include "schedule.h"

namespace solder {

struct Buffers {
  struct Scratch {
    KernelContext::Binding* binding;
    /// An input which is not read again. Without a storage, the offset is in the arena.
    Location place;
  };

  /// `tasks` are those of `schedule`, or others that give its results.
  Buffers(const TaskSchedule& schedule, const std::vector<Task>& tasks, const Device& device);

  size_t arena_bytes = 0;
  /// Offsets in the arena, of what tasks compute.
  std::unordered_map<const Value*, size_t> results;
  /// Next values that are written over their states.
  std::unordered_map<const Value*, const Value*> in_place;
  std::vector<Carry> copies;       ///< The others, which are copied when the tasks are done.
  size_t first_update = SIZE_MAX;  ///< The first task that overwrites a state.

  // For each task.
  std::vector<std::vector<Scratch>> scratch;
  std::vector<size_t> waiters;     ///< See `find_waiters`.
  std::vector<size_t> live_bytes;  ///< Of the arena.
};

}  // namespace solder
