#pragma once

#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "solder/ir/builder.h"

namespace solder {

/// A builder's hook that turns a node into constants, where its inputs or its types decide them.
/// It does not mind their size. Throws where running the node would.
std::optional<Exprs> fold_node(Builder& builder, const Node& node);

/// A builder that computes whatever constants and sizes decide, for a graph that is to run.
class FoldingBuilder {
 public:
  /// If the graph's inputs have static sizes, every result must get them: it throws `ValueNeeded`
  /// where that takes an input's value. It folds no result of more than `most_bytes`.
  explicit FoldingBuilder(Graph& graph, size_t most_bytes = SIZE_MAX);

  Builder& operator*() { return builder_; }
  Builder* operator->() { return &builder_; }

 private:
  std::optional<Exprs> simplify(const Node& node);
  std::optional<Exprs> settle_sizes(const Node& node);
  std::optional<Exprs> fold(const Node& node);
  bool has_known_operands(const Node& node) const;
  std::optional<Exprs> fold_spread(const Node& node);

  Builder builder_;
  size_t most_bytes_, folded_bytes_ = 0;
  bool is_sized_;
  const Node* outermost_ = nullptr;
  /// Large views of small constants. They fold only for a reader that does.
  std::unordered_set<const Value*> spread_;
};

/// A graph for one set of input sizes, which is copied node by node from one that has symbols.
class Specialization {
 public:
  Specialization(const Graph& general, const std::vector<Type>& input_types,
                 size_t most_folded_bytes = SIZE_MAX);

  /// Its operands must have been copied. Returns the nodes that it became: none, if it has folded.
  std::span<Node* const> copy(const Node& node);
  Value* copy_of(const Value* value);
  Graph& graph() { return graph_; }

 private:
  Graph graph_;
  std::unordered_map<const Value*, Value*> copies_;
  FoldingBuilder builder_;
};

}  // namespace solder
