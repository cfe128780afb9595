#pragma once

#include "solder/passes/sequences.h"

namespace solder {

/// Copies a graph as straight-line code. It inlines functions, takes the branch of each If, unrolls
/// loops, and resolves sequences, so `builder` must fold constants. `before_node` hears of each
/// node of `graph` itself.
Items inline_flat(Builder& builder, const Graph& graph, const Items& arguments, int64_t most_trips,
                  const std::function<void(const Node*)>& before_node);

}  // namespace solder
