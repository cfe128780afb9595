#pragma once

#include "solder/ir/graph.h"

namespace solder {

/// What `nodes` read, and `outputs` are, that none of `nodes` computes. Constants are left out.
Values inputs_of(std::span<Node* const> nodes, const Values& outputs = {});

/// Some nodes of `graph` as a graph of their own. Its inputs stand for `inputs`, in order, and must
/// cover `inputs_of`. Its outputs are `outputs`, under the names of `namesakes`.
Graph extract(const Graph& graph, std::span<Node* const> nodes, const Values& inputs,
              const Values& outputs, const Values& namesakes);

/// The two sides of a rewrite, with the same inputs and outputs.
struct Region {
  Graph before, after;

  static Region of(const Graph& watched, const Change& change);
};

}  // namespace solder
