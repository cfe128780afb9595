#pragma once

#include "runner.h"
#include "solder/runtime/verify.h"

namespace solder {

/// Runs `original` with the choices that `changed` makes: the results of ArgMax, ArgMin, TopK and
/// comparisons of floats. It fails unless the original's own scores for each choice, and for its
/// own, are within the tolerance of each other. Null if the two have no such node in common.
std::unique_ptr<Runner> defer_on_near_ties(const Graph& original, const Graph& changed,
                                           const std::shared_ptr<Device>& device, uint64_t seed,
                                           const Tolerance& tolerance);

}  // namespace solder
