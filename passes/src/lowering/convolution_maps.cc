// Fusion(Conv(x)) -> one Fusion, where the device has a kernel for that.
#include <algorithm>
#include <array>

#include "lowering/sweep.h"
#include "solder/ir/fusion.h"

namespace solder::passes {
namespace {

/// The convolution whose result only that region of one result reads, or null.
Node* sole_convolution(const Node& fusion) {
  if (!fusion.is("Fusion") || fusion.outputs().size() != 1) return nullptr;
  for (const Value* x : fusion.inputs()) {
    Node* node = x->producer();
    if (node && (node->is("Conv") || node->is("FusedConvolution")) && x->uses().size() == 1)
      return node;
  }
  return nullptr;
}

NodeSpec joined(const Node& window, const Node& fusion, const Registry& registry) {
  const auto body = std::make_shared<Graph>(registry);
  Builder builder(*body);
  Values inputs;
  const auto argument = [&](Value* x) {
    if (!x) return Expr();
    inputs.push_back(x);
    return builder(body->add_input(str("x{}", body->inputs().size()), x->type()));
  };
  Exprs operands;
  for (Value* x : window.inputs()) operands.push_back(argument(x));
  const Expr result = emit(window.op(), operands, window.attributes());
  body->set_type(result.value(), window.output()->type());
  operands.clear();
  for (Value* x : fusion.inputs()) operands.push_back(x == window.output() ? result : argument(x));
  body->add_output(
      "y0", builder.inline_graph(*fusion.attributes().as<Fusion>().body, operands)[0].value());
  return {.op = "Fusion",
          .inputs = std::move(inputs),
          .attributes = {{"body", std::shared_ptr<const Graph>(body)}, {"parts", Ints{1}}},
          .name = fusion.name()};
}

size_t join_all(Graph& graph, const LoweringTarget& target) {
  const std::vector<Node*> nodes = graph.nodes();
  if (std::ranges::none_of(nodes, [](const Node* node) { return sole_convolution(*node); }))
    return 0;
  Specialization sample(graph, target.input_types, kMostFoldedInSamples);
  size_t rewrites = 0;
  for (Node* node : nodes) {
    sample.copy(*node);
    Node* window = sole_convolution(*node);
    if (!window || !(target.crosses_nodes || target.have_one_source(*window, *node))) continue;
    Node* both = graph.add_node(joined(*window, *node, graph.registry()));
    const std::span<Node* const> sized = sample.copy(*both);
    if (sized.size() != 1 || !target.has_kernel(*sized[0])) {
      graph.erase(both);
      continue;
    }
    graph.place_at(both, *node);
    graph.set_type(both->output(), node->output()->type());
    graph.rename(both->output(), node->output()->name());
    graph.replace_all_uses(node->output(), both->output());
    graph.announce({"join_convolution_maps", std::array{window, node}, std::array{both},
                    std::array{std::pair(node->output(), both->output())}});
    graph.erase(node);
    graph.erase(window);
    ++rewrites;
  }
  return rewrites;
}

}  // namespace

Pass join_convolution_maps(const LoweringTarget& target) {
  return {.name = "join_convolution_maps",
          .summary = "Leave a region of maps, such as any activation, to the convolution before it",
          .run = [target](Graph& graph,
                          PassReport& report) { report.rewrites += join_all(graph, target); },
          .waits = true};
}

}  // namespace solder::passes
