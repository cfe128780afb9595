#pragma once

#include "solder/ir/graph.h"

namespace solder {

/// The smallest table that `input` indexes, directly or by way of ops that only move it.
std::optional<int64_t> index_limit(const Value& input);

/// Whether a Div divides by it.
bool is_divisor(const Value& input);

/// How an input hides positions from a softmax.
struct Mask {
  bool is_added = false;   ///< To the scores, as it is. Otherwise it is a code.
  double hiding_code = 0;  ///< Or else the one that does not hide: the graph need not say which.
};
/// Empty if it does not. A float must have no other use.
std::optional<Mask> mask_of(const Value& input);

}  // namespace solder
