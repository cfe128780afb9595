#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace solder {

/// What an input is to training.
enum class StateRole : uint8_t {
  parameter,
  statistic,  ///< A batch norm's running mean or variance.
  momentum,
  first_moment,
  second_moment,
  step_count,
  accumulator,         ///< A gradient's sum over the batches of a step.
  accumulated_weight,  ///< What those batches' losses are a mean over.
  loss_scale,
  good_steps,
  skipped_steps,
  fp8_input,
  fp8_weight,
  fp8_gradient,
  weight_scaling,
  other,  ///< State of a user's own.

  // A trainer sets these for each batch. They have no next value.
  learning_rate,
  ends_step,
  share,  ///< 0 for a process that has no row of its own.
  total,  ///< A count over all the batches of a step.
};

struct StateEntry {
  StateRole role = StateRole::other;
  std::string owner;     ///< The parameter or layer that it belongs to, if any.
  std::string gradient;  ///< The name of an output, or empty.
  std::string next;      ///< The same.
};

/// By the names of the inputs. `solder/ir/state.h` reads and writes it.
using StateTable = std::map<std::string, StateEntry, std::less<>>;

}  // namespace solder
