// AllReduce -> Exchange of one flat buffer, as soon as its operands are there, and in one order on
// every process.
#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "lowering/sweep.h"
#include "solder/ir/gradient.h"
#include "training/data_parallel.h"

namespace solder::passes {
namespace {

Exprs flatten_reduction(Builder& builder, const Node& node, const Node& sized, int64_t processes) {
  std::vector<std::pair<size_t, int64_t>> slots;
  for (const Value* y : node.outputs()) {
    if (y && y->slot() > 0 && !y->uses().empty())
      slots.emplace_back(y->slot(), element_count(sized.input(y->slot())->type().sizes()));
  }
  const FlatReduction flat(builder, node, slots, processes, false);
  Exprs results(node.outputs().size());
  results[0] = flat.weight;
  for (size_t i = 0; i < slots.size(); ++i) {
    const size_t slot = slots[i].first;
    const Expr sizes = flat.results[i].ints(sized.input(slot)->type().sizes());
    results[slot] = emit("Reshape", {flat.results[i], sizes}, {{"allowzero", 1}});
  }
  return results;
}

/// Each exchange comes as soon as it can, with all that only prepares it. The two passes keep their
/// order, and what takes an exchange's results stays late.
void start_early(Graph& graph) {
  const std::vector<Node*> nodes = graph.nodes();
  std::unordered_set<const Node*> exchanged, in_the_passes, preparing;
  for (const Node* node : nodes) {
    const auto is_exchanged = [&](const Value* x) {
      return x && exchanged.contains(x->producer());
    };
    if (node->is("Exchange") || std::ranges::any_of(node->inputs(), is_exchanged))
      exchanged.insert(node);
  }
  for (Node* node : std::views::reverse(nodes)) {
    const bool stays = is_grad(*node) || in_the_passes.contains(node);
    const bool moves =
        node->is("Exchange") || (!stays && preparing.contains(node) && !exchanged.contains(node));
    if (moves) graph.place_at(node, *nodes.front());
    for (const Value* x : node->inputs()) {
      if (x && (stays || moves)) (stays ? in_the_passes : preparing).insert(x->producer());
    }
  }
}

/// The later passes differ with a process's rows, and now cannot change the order.
void chain(Graph& graph) {
  Value* last = nullptr;
  for (Node* node : graph.nodes()) {
    if (!node->is("Exchange")) continue;
    if (last && !graph.redirect({node, 0}, last)) fail("{} reads its own result", *node);
    last = node->output();
  }
}

}  // namespace

Pass order_exchanges(const LoweringTarget& target) {
  const Pass flatten = lowering_pass(
      {.name = "order_exchanges",
       .concerns = [](const Node& node, bool) { return node.is("AllReduce"); },
       .rewrite = [processes = target.processes](Builder& builder, const Node& node,
                                                 const Node& sized) -> std::optional<Exprs> {
         return flatten_reduction(builder, node, sized, processes);
       }},
      target);
  return {.name = flatten.name, .run = [flatten](Graph& graph, PassReport& report) {
            if (graph.node_count() == 0) return;
            flatten.run(graph, report);
            start_early(graph);
            chain(graph);
          }};
}

}  // namespace solder::passes
