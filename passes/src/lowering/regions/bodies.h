#pragma once

#include "lowering/regions/units.h"

namespace solder::passes {

/// A Fusion that is yet to be added, in terms of the graph as it is.
struct PendingFusion {
  Fusion fusion;
  Values inputs, outputs;
  std::vector<Node*> members;  ///< In the order of the graph.
  std::vector<Node*> helpers;  ///< The views and sizes that it has copies of.

  /// Each region becomes a part. Empty if the body's sizes cannot be inferred from its inputs.
  static std::optional<PendingFusion> of(const Graph& graph, const Roles& roles, const Units& units,
                                         const std::vector<Unit*>& regions);
};

}  // namespace solder::passes
