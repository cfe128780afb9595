// How a device's pass goes through a graph, whose sizes may be symbols.
#pragma once

#include "solder/passes/folding.h"
#include "solder/passes/lowering.h"

namespace solder::passes {

/// Nothing larger decides a size, and each plan folds the rest for its own sizes.
inline constexpr size_t kMostFoldedInSamples = 1 << 14;

struct LoweringRule {
  std::string name, summary;
  /// Whether to look at a node. `is_new` is true of one that this pass has just added.
  std::function<bool(const Node&, bool is_new)> concerns;
  /// What replaces `node`, if anything. `sized` is that node as it is for the first sizes.
  std::function<std::optional<Exprs>(Builder&, const Node& node, const Node& sized)> rewrite;
  bool spreads = false;  ///< A rewrite may make it concern later nodes.
};

Pass lowering_pass(LoweringRule rule, const LoweringTarget& target);

/// For a rule that remembers what it has made. Each sweep gets a new `Rewriter(target)`, which has
/// the rule's two functions.
template <class Rewriter>
Pass lowering_pass_with(LoweringRule rule, const LoweringTarget& target) {
  Pass pass = lowering_pass(rule, target);
  rule.concerns = [](const Node& node, bool) { return Rewriter::concerns(node); };
  pass.run = [rule, target](Graph& graph, PassReport& report) {
    Rewriter rewriter(target);
    LoweringRule own = rule;
    own.rewrite = std::bind_front(&Rewriter::rewrite, &rewriter);
    lowering_pass(std::move(own), target).run(graph, report);
  };
  return pass;
}

/// It cannot be skipped, since each process would then train alone.
Pass order_exchanges(const LoweringTarget& target);
Pass tile_attention(const LoweringTarget& target);
LoweringRule widen(const LoweringTarget& target);
Pass channels_last(const LoweringTarget& target);
LoweringRule decompose_composites(const LoweringTarget& target);
LoweringRule cross_entropy_by_rows();
LoweringRule picks_as_views();
LoweringRule updates_as_formulas();
Pass pad_products(const LoweringTarget& target);
Pass join_epilogues(const LoweringTarget& target);
Pass form_weights_ahead(const LoweringTarget& target);
Pass scale_integer_products(const LoweringTarget& target);
Pass join_convolution_maps(const LoweringTarget& target);
/// Where no kernel may do the work of two nodes, it is called `fuse_parts`.
Pass fuse_regions(const LoweringTarget& target);

/// A node's decomposition, in which GELU and a layer norm keep digits that their usual parts lose,
/// and an FP8 layer keeps its codes.
Exprs decompose_for_regions(Builder& builder, const Node& node);
/// A window op that has its channels last, in terms of one that has not.
Exprs with_channels_first(Builder& builder, const Node& node);

}  // namespace solder::passes
