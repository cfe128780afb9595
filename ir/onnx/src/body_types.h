// Types, from the graph around a body into it and out again.
#pragma once

#include "proto.h"

namespace solder {

/// Infers types again as more becomes known. Unlike `infer_types`, it also takes in bodies and the
/// other nodes that Solder only carries.
class TypeRefiner {
 public:
  explicit TypeRefiner(const Graph& model) : model_(model) {}

  /// These throw if the types do not fit. A body that they do not fit stays as it is, since it need
  /// never run.
  void refine(Graph& graph);
  void refine(Graph& graph, Node& node);

  /// The body with the types and constants that its node has now. Throws if they do not fit it.
  Body typed(const Graph& owner, const Node& node, const Body& body);

 private:
  Graph typed_graph(const Graph& owner, const Node& node, const Body& body,
                    const std::vector<Type>& own_types);
  Graph typed_loop(const Graph& owner, const Node& node, const Body& body);
  void refine_carried(Graph& graph, const Node& node);

  const Graph& model_;
  std::optional<proto::ForeignTypes> foreign_;
  int loop_depth_ = 0;
};

/// Gives the node's outputs what its bodies say of them. Returns whether any has gained an element
/// type, a rank, a static size or, with `takes_symbols`, a size from outside. If not, none changes.
bool take_types_from_bodies(Graph& graph, const Node& node, bool takes_symbols);

/// For a graph that has just been read.
void type_bodies(Graph& graph);

}  // namespace solder
