// The last part of scheduling: repeating tasks, so that their results need not be kept.
#pragma once

#include "schedule.h"

namespace solder {

/// All that a step takes of the device's memory.
size_t peak_bytes_of(const TaskSchedule& schedule, const Device& device);

/// Throws, saying what is needed, if it cannot meet the limit. Nothing may be formed ahead.
void recompute(TaskSchedule& schedule, const Recomputing& how, const Device& device);

}  // namespace solder
