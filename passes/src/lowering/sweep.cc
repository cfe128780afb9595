#include "lowering/sweep.h"

#include <algorithm>
#include <array>

#include "solder/ir/limits.h"

namespace solder {
namespace passes {
namespace {

class Sweep {
 public:
  Sweep(Graph& graph, const LoweringRule& rule, const LoweringTarget& target)
      : graph_(graph), rule_(rule), builder_(graph) {
    if (!std::ranges::all_of(graph.inputs(), &Type::is_static, &Value::type))
      sample_.emplace(graph, target.input_types, kMostFoldedInSamples);
  }

  /// Returns the number of rewrites.
  size_t visit(Node* node, int depth = 0) {
    if (depth > limits::kCallDepth) fail("{} decomposes without end", *node);
    const Node* sized = with_sizes(node);
    if (!sized || !rule_.concerns(*node, depth > 0)) return 0;
    const size_t first = builder_->added().size();
    const std::optional<Exprs> results = rule_.rewrite(*builder_, *node, *sized);
    if (!results) return 0;
    const std::span newest = std::span(builder_->added()).subspan(first);
    const std::vector<Node*> added(newest.begin(), newest.end());
    replace(node, *results, added);
    size_t rewrites = 1;
    for (Node* heir : added) rewrites += visit(heir, depth + 1);
    return rewrites;
  }

 private:
  /// Null if the sizes decide its results.
  const Node* with_sizes(const Node* node) {
    if (!sample_) return node;
    const std::span<Node* const> copies = sample_->copy(*node);
    return copies.size() == 1 && copies[0]->def() == node->def() ? copies[0] : nullptr;
  }

  void replace(Node* node, const Exprs& results, const std::vector<Node*>& added) {
    for (Node* heir : added) {
      graph_.place_at(heir, *node);
      graph_.rename(heir, node->name());
    }
    std::vector<std::pair<Value*, Value*>> replaced;
    for (Value* old : node->outputs()) {
      if (!old || old->uses().empty()) continue;
      Value* result = results[old->slot()].value();
      if (result->producer() && result->name().empty()) graph_.rename(result, old->name());
      graph_.replace_all_uses(old, result);
      replaced.emplace_back(old, result);
    }
    graph_.announce({rule_.name, std::array{node}, added, replaced});
    graph_.erase(node);
  }

  Graph& graph_;
  const LoweringRule& rule_;
  FoldingBuilder builder_;
  std::optional<Specialization> sample_;
};

}  // namespace

Pass lowering_pass(LoweringRule rule, const LoweringTarget& target) {
  Pass pass{.name = rule.name, .summary = rule.summary, .repeats = true};
  pass.run = [rule = std::move(rule), target](Graph& graph, PassReport& report) {
    std::vector<Node*> nodes = graph.nodes();
    while (!nodes.empty() && !rule.concerns(*nodes.back(), false)) nodes.pop_back();
    if (nodes.empty()) return;
    if (rule.spreads) nodes = graph.nodes();
    Sweep sweep(graph, rule, target);
    for (Node* node : nodes) report.rewrites += sweep.visit(node);
    if (report.rewrites > 0) remove_dead_code(graph);
  };
  return pass;
}

}  // namespace passes

std::vector<Pass> lowering_passes(const LoweringTarget& target) {
  using namespace passes;
  std::vector<Pass> list;
  if (target.processes > 0) list.push_back(order_exchanges(target));
  if (target.attention != AttentionTiling::none) list.push_back(tile_attention(target));
  const bool generates = target.regions == Regions::generated;
  if (generates)
    list.insert(list.end(), {pad_products(target), join_epilogues(target),
                             lowering_pass(picks_as_views(), target)});
  list.push_back(lowering_pass(widen(target), target));
  if (generates)
    list.insert(list.end(), {lowering_pass(cross_entropy_by_rows(), target),
                             lowering_pass(updates_as_formulas(), target)});
  if (target.channels_last != ChannelsLast::nothing) list.push_back(channels_last(target));
  list.push_back(lowering_pass(decompose_composites(target), target));
  if (generates && target.crosses_nodes && !target.saves_memory)
    list.push_back(form_weights_ahead(target));
  if (target.regions == Regions::interpreted) list.push_back(scale_integer_products(target));
  if (target.regions != Regions::none) list.push_back(fuse_regions(target));
  if (target.regions == Regions::interpreted) list.push_back(join_convolution_maps(target));
  return list;
}

std::vector<Pass> all_lowering_passes() {
  const LoweringTarget all{.regions = Regions::generated,
                           .channels_last = ChannelsLast::images,
                           .attention = AttentionTiling::rows};
  std::vector<Pass> list = lowering_passes(all);
  list.push_back(passes::fuse_regions({.crosses_nodes = false}));
  list.push_back(passes::scale_integer_products(all));
  list.push_back(passes::join_convolution_maps(all));
  return list;
}

std::vector<std::string> unfused(std::vector<std::string> skipped) {
  skipped.emplace_back(kFuseRegions);
  return skipped;
}

bool is_lowering_pass(std::string_view name) {
  return std::ranges::count(all_lowering_passes(), name, &Pass::name) > 0;
}

}  // namespace solder
