// How a device's pass goes through a graph, whose sizes may be symbols.
#pragma once

#include "solder/passes/folding.h"
#include "solder/passes/lowering.h"

namespace solder::passes {

struct LoweringRule {
  std::string name, summary;
  /// Whether to look at a node. `is_new` is true of one that this pass has just added.
  std::function<bool(const Node&, bool is_new)> concerns;
  /// What replaces `node`, if anything. `sized` is that node as it is for the first sizes.
  std::function<std::optional<Exprs>(Builder&, const Node& node, const Node& sized)> rewrite;
};

Pass lowering_pass(LoweringRule rule, const LoweringTarget& target);

Pass tile_attention(const LoweringTarget& target);
LoweringRule widen(const LoweringTarget& target);
LoweringRule channels_last(const LoweringTarget& target);
LoweringRule decompose_composites(const LoweringTarget& target);

/// A window op that has its channels last, in terms of one that has not.
Exprs with_channels_first(Builder& builder, const Node& node);

}  // namespace solder::passes
