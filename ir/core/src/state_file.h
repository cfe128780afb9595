#pragma once

#include "solder/ir/graph.h"

namespace solder {

/// Where a model's metadata has its table of state. docs/files.md has the format.
inline constexpr const char* kStateKey = "solder.state";

/// Empty if a file needs no table.
std::optional<std::string> print_state(const Graph& graph);
StateTable parse_state(const std::string& text);
/// For a file that has no table. Those of format 1 went by names.
StateTable migrated_state(const Graph& graph);

}  // namespace solder
