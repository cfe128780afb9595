// Cutting a graph where a node must wait for data.
#pragma once

#include "solder/ir/graph.h"

namespace solder {

/// Three graphs that together do what one does. Each input of a later one is an input of the first,
/// or has the name of an earlier one's output. Each output of the whole is in one of them.
struct Cut {
  Graph before;  ///< All that does not depend on the node. It has every input.
  Graph at;      ///< The node, and the readers of its sequences.
  Graph after;
};

/// `new_name` names a value that is handed on. What constants and sizes decide is not, but stands
/// in each graph that needs it. Empty if `at` would be the whole.
std::optional<Cut> cut_around(const Graph& graph, const Node& node,
                              const std::function<std::string(const Value&)>& new_name);

}  // namespace solder
