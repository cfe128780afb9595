#pragma once

#include "solder/runtime/verify.h"

namespace solder {

/// What inputs are made up of.
enum class Filling : uint8_t {
  plain,         ///< Integers that index no table are 0 or 1, and a flag, alone in its row, is 1.
  digits,        ///< Those integers, but for masks, are digits of either sign.
  flags_off,     ///< A flag is 0.
  hidden_row,    ///< A mask hides one row entirely.
  infinite_row,  ///< A mask that is added does so with minus infinity, not the lowest number.
};
/// Whether that makes any input other than `plain` does.
bool changes_any(Filling filling, const Graph& graph, const InputSizes& sizes);
/// Adds a value for each of `sizes`.
Tensors make_up_inputs(const Graph& graph, const InputSizes& sizes, uint64_t seed, Tensors given,
                       Filling filling = Filling::plain);

}  // namespace solder
