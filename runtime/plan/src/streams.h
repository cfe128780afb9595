#pragma once

#include "task.h"

namespace solder {

/// For each task, the first that runs only once it is done, which may be one past the last. That is
/// the next one, unless it is on the second stream.
std::vector<size_t> find_waiters(const std::vector<Task>& tasks, const Device& device);

}  // namespace solder
