#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "solder/ir/builder.h"

namespace solder {

/// A rewrite in the making. New nodes are in the graph already, but nothing old reads them.
/// Any step may decline it by throwing an `Error` with the reason.
struct Transaction {
  Builder& builder;
  std::vector<Node*> matched;                       ///< Producers first.
  std::vector<Node*> doomed;                        ///< The matched nodes, their twins and sums.
  std::vector<std::pair<Value*, Value*>> replaced;  ///< Old and new.

  bool is_inner(const Value* value) const {
    return std::ranges::count(matched, value->producer()) > 0;
  }
  bool is_doomed(const Node* node) const { return std::ranges::count(doomed, node) > 0; }
  /// Null if there is none.
  Value* replacement(const Value* old) const {
    const auto found = std::ranges::find(replaced, old, &std::pair<Value*, Value*>::first);
    return found == replaced.end() ? nullptr : found->second;
  }
};

/// Dooms the twins of the matched nodes.
void claim_twins(Transaction& transaction);
/// Differentiates the replacement, and lets its gradients replace those of the twins.
void rewrite_backward(Transaction& transaction);

}  // namespace solder
