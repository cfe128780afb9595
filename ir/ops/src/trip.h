#pragma once

#include "common.h"

namespace solder::ops {

/// The operands of a Recurrence, or of its body.
struct Trip {
  Exprs states, sequences, fixed;

  Exprs all() const;
};

/// Adds a Recurrence. `step` gives the next states, and then a slice of each new sequence.
Exprs recur(const Trip& operands, bool reverse, const std::function<Exprs(const Trip&)>& step);

}  // namespace solder::ops
