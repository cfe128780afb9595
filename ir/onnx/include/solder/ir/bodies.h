#pragma once

#include <optional>
#include <string_view>

#include "solder/ir/graph.h"

// The graphs inside a node that Solder only carries. `owner` is the graph that holds the node, and
// `arguments` gives the element type of each input of the result, or `undefined`.

namespace solder {

/// The subgraph in that attribute. Its inputs are its own, and then all of the node's captures.
Graph subgraph_of(const Graph& owner, const Node& node, std::string_view attribute,
                  const std::vector<Type>& arguments);

/// The body of the model's function, or of the standard op, that the node calls; empty if there is
/// none. It has an input and an output for each that is present. A standard op's body may depend on
/// its inputs' shapes.
std::optional<Graph> function_body(const Graph& owner, const Node& node,
                                   const std::vector<Type>& arguments);

/// Functions in ONNX's text syntax, each as a graph of its name whose inputs have no types. One
/// that imports no opsets takes the newest.
std::vector<Graph> parse_functions(std::string_view text,
                                   const Registry& registry = default_registry());
/// Whether a standard op is in both opsets, in the same version.
bool is_same_op(const std::string& op, int opset, int other_opset);

}  // namespace solder
