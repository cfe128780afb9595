// Copying the nodes of one graph into another, on other values.
#pragma once

#include <unordered_map>

#include "solder/ir/graph.h"

namespace solder {

/// For values of one graph, those that stand for them in another.
using Copies = std::unordered_map<const Value*, Value*>;

/// A constant that shares the tensor of `constant`, and has its origin and its records.
Value* copy_constant(const Value& constant, Graph& to, std::string name);
/// A value of `to` that stands for `outer`: a constant if that is one, else an input.
Value* stand_in_for(const Value& outer, Graph& to, std::string name);
/// Adds the body's own inputs to `to`.
Copies own_inputs_in(Graph& to, const Body& body);

/// `copies` must have each input that is read, and gains all other values. Returns the new nodes.
std::vector<Node*> copy_nodes(const Graph& from, Graph& to, Copies& copies);
/// The same, with the outputs.
void copy_whole(const Graph& from, Graph& to, Copies& copies);

}  // namespace solder
