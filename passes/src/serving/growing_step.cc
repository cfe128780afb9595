#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "solder/ir/builder.h"
#include "solder/ir/fused_ops.h"
#include "solder/ir/op.h"
#include "solder/passes/serving.h"

namespace solder {
namespace {

/// The nodes that the caches' length concerns, and all that they need, unless they follow a layer.
std::unordered_set<const Node*> find_prologue(const Graph& graph) {
  const std::vector<Node*> nodes = graph.nodes();
  const auto varies = [](const Value* x) { return x && !x->type().is_static(); };
  std::unordered_set<const Node*> later, prologue;
  for (const Node* node : nodes) {
    const auto is_later = [&](const Value* x) { return x && later.contains(x->producer()); };
    const bool appends = node->is("ScatterElements") && node->output()->is_output();
    if (appends || Block::describes(node->op()) || !is_pure(*node) ||
        std::ranges::any_of(node->inputs(), is_later))
      later.insert(node);
  }
  for (const Node* node : std::views::reverse(nodes)) {
    if (later.contains(node)) continue;
    const auto is_computed = [&](size_t slot) {
      return node->input(slot) && !node->input(slot)->constant();
    };
    if (!prologue.contains(node) && std::ranges::none_of(node->inputs(), varies) &&
        std::ranges::none_of(node->outputs(), varies) &&
        std::ranges::none_of(node->def()->static_inputs, is_computed))
      continue;
    prologue.insert(node);
    for (const Value* x : node->inputs()) {
      if (x && x->producer()) prologue.insert(x->producer());
    }
  }
  // Each graph that needs one has its own, so that it never runs.
  std::erase_if(prologue, [](const Node* node) { return node->is("FromPanels"); });
  return prologue;
}

/// Without the nodes and the inputs that no output needs.
Graph trimmed(Graph graph) {
  remove_dead_code(graph);
  Graph result(graph.registry());
  Builder builder(result);
  Exprs arguments;
  for (const Value* input : graph.inputs())
    arguments.push_back(
        input->uses().empty() ? Expr() : builder(result.add_input(input->name(), input->type())));
  const Exprs results = builder.inline_graph(graph, arguments);
  for (size_t i = 0; i < results.size(); ++i) {
    const Graph::Output& output = graph.outputs()[i];
    result.add_output({.name = output.name, .value = results[i].value(), .listed = output.listed});
  }
  return result;
}

}  // namespace

std::optional<GrowingStep> GrowingStep::of(Graph graph, std::vector<GrowingCache> caches) {
  GrowingStep step{std::move(caches), Graph(), Graph()};
  const std::unordered_set<const Node*> prologue = find_prologue(graph);
  const size_t own_outputs = graph.outputs().size();
  const auto is_outside = [&](const Use& use) { return !prologue.contains(use.node); };
  const auto decides_a_size = [&](const Use& use) {
    return use.node && is_outside(use) &&
           std::ranges::count(use.node->def()->static_inputs, use.index) > 0;
  };
  for (const Node* node : graph.nodes()) {
    for (Value* y : prologue.contains(node) ? node->outputs() : Values()) {
      if (!y || std::ranges::none_of(y->uses(), is_outside)) continue;
      if (std::ranges::any_of(y->uses(), decides_a_size)) return std::nullopt;
      std::string name = str("handed on ({})", graph.outputs().size());
      while (graph.find(name)) name += '_';
      graph.add_output(name, y);
    }
  }
  Graph first = graph;
  first.remove_outputs(
      [&](const Graph::Output& output) { return graph.output_index(output.name) < own_outputs; });
  step.prologue = trimmed(std::move(first));

  const std::vector handed(graph.outputs().begin() + static_cast<ptrdiff_t>(own_outputs),
                           graph.outputs().end());
  graph.keep_first_outputs(own_outputs);
  for (const Graph::Output& output : handed)
    graph.replace_all_uses(output.value,
                           graph.add_input(output.name, output.value->type().without_contents()));
  step.main = trimmed(std::move(graph));
  for (const GrowingCache& cache : step.caches) {
    Value* store = step.main.find_source(cache.store);
    Shape empty = store->type().dims();
    empty[GrowingCache::kAxis] = 0;
    step.main.store(store, Tensor(store->dtype(), *to_ints(empty)));  // State needs a first value.
    step.main.header().state[cache.store] = {.next = cache.store + ".next"};
  }
  return step;
}

}  // namespace solder
