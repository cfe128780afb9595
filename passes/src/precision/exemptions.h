#pragma once

#include <string_view>
#include <unordered_map>

#include "solder/ir/graph.h"

namespace solder::passes {

/// The nodes that no conversion may touch, because of where their numbers go or come from. Each has
/// its reason.
using Exemptions = std::unordered_map<const Node*, std::string_view>;

Exemptions exemptions_of(const Graph& graph);

}  // namespace solder::passes
