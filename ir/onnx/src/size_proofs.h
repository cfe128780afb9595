#pragma once

#include "solder/ir/graph.h"

namespace solder {

/// Adds to the types of `graph` what holds of its sizes on every run that does not fail: that axes
/// of one name are equal, that an axis is not empty, and the static sizes that a carried node must
/// give. This stays in the types when the nodes that prove it are rewritten.
void prove_sizes(Graph& graph);

}  // namespace solder
