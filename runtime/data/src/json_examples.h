#pragma once

#include <string_view>

#include "solder/ir/graph.h"

namespace solder {

/// Reads one JSON object for each example, on lines or in a list. Each key becomes an array. One
/// that cannot is an error if it is an input of `graph`, and otherwise a tensor with no type.
Tensors parse_json_examples(std::string_view bytes, const Graph& graph);

}  // namespace solder
