// A sine turns its angle's relative error into an absolute one: float16 is off by 0.25 near 1000.
// So all that goes into an angle is exempt. So is what a runtime would compute in integers, which
// a Cast would keep it from doing.
#include "precision/exemptions.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "solder/ir/bodies.h"
#include "solder/ir/fused_ops.h"
#include "solder/ir/op.h"

namespace solder::passes {
namespace {

using NodeSet = std::unordered_set<const Node*>;

bool is_periodic(std::string_view op) { return op == "Sin" || op == "Cos" || op == "Tan"; }

/// Finds the operands that a node takes for angles, or makes angles of.
class AngleFinder {
 public:
  Values operands(const Graph& graph, const Node& node) {
    if (node.is("FusedElementwise")) return in_chain(node);
    return is_periodic(node.op()) || (!node.def() && in_bodies(graph, node)) ? node.inputs()
                                                                             : Values();
  }

 private:
  static Values in_chain(const Node& node) {
    Values so_far = {node.input(0)};
    Values angles;
    for (const ChainStep& step : chain_steps(node.attributes())) {
      if (step.is_binary()) so_far.push_back(node.input(step.operand));
      if (is_periodic(step.op)) angles = so_far;
    }
    return angles;
  }

  bool in_graph(const Graph& graph) {
    return std::ranges::any_of(graph.nodes(),
                               [&](const Node* node) { return !operands(graph, *node).empty(); });
  }

  bool in_bodies(const Graph& graph, const Node& node) {
    if (!node.foreign().domain.empty()) return in_function(graph, node);
    const auto in_subgraph = [&](const char* attribute, size_t inputs) {
      return in_graph(subgraph_of(graph, node, attribute, std::vector<Type>(inputs)));
    };
    if (node.op() == "If") {
      const size_t captures = node.foreign().captures.size();
      return in_subgraph("then_branch", captures) || in_subgraph("else_branch", captures);
    }
    return (node.op() == "Loop" || node.op() == "Scan") &&
           in_subgraph("body", node.inputs().size());
  }

  bool in_function(const Graph& graph, const Node& call) {
    const auto [known, is_new] = functions_.try_emplace({call.foreign().domain, call.op()});
    if (!is_new) return known->second;
    const std::optional<Graph> body =
        function_body(graph, call, std::vector<Type>(call.inputs().size()));
    return known->second = body && in_graph(*body);
  }

  std::map<std::pair<std::string, std::string>, bool> functions_;
};

/// The node whose real numbers `value` holds, or null. Sizes and indices lead nowhere.
const Node* source_of(const Value* value) {
  return value && !is_integral(value->dtype()) ? value->producer() : nullptr;
}

/// The nodes whose numbers go into those operands, however far back.
NodeSet nodes_behind(Values pending) {
  NodeSet sources;
  while (!pending.empty()) {
    const Node* node = source_of(pending.back());
    pending.pop_back();
    if (!node || !sources.insert(node).second) continue;
    for (size_t i = 0; i < node->inputs().size(); ++i) {
      if (!node->def() || std::ranges::count(node->def()->type_inputs, i) == 0)
        pending.push_back(node->input(i));
    }
  }
  return sources;
}

void exempt_angles(const Graph& graph, Exemptions& exemptions) {
  AngleFinder finder;
  Values angles;
  for (const Node* node : graph.nodes()) {
    try {
      std::ranges::copy(finder.operands(graph, *node), std::back_inserter(angles));
    } catch (const Error&) {
      // A body that cannot be read may hold anything.
      std::ranges::copy(node->inputs(), std::back_inserter(angles));
    }
  }
  for (const Node* node : nodes_behind(angles))
    exemptions.emplace(node, "its result goes into an angle, which needs float32");
}

void exempt_quantized(const Graph& graph, Exemptions& exemptions) {
  Values quantized;
  for (const Node* node : graph.nodes()) {
    if (node->op() == "QuantizeLinear") quantized.push_back(node->input(0));
  }
  const NodeSet before_quantizing = nodes_behind(quantized);
  NodeSet after_dequantizing;
  NodeSet dequantizing;  // With the moves that follow.
  for (const Node* node : graph.nodes()) {
    const auto reads = [&](const NodeSet& nodes) {
      return std::ranges::any_of(node->inputs(),
                                 [&](const Value* x) { return nodes.contains(source_of(x)); });
    };
    const bool moves = node->def() && node->def()->moves_data;
    if (node->op() == "DequantizeLinear" || (moves && reads(dequantizing)))
      dequantizing.insert(node);
    if (!dequantizing.contains(node) && !reads(after_dequantizing)) continue;
    after_dequantizing.insert(node);
    if (before_quantizing.contains(node)) exemptions.emplace(node, "it is between quantize pairs");
    if (reads(dequantizing)) exemptions.emplace(node, "it reads a dequantized tensor");
  }
}

}  // namespace

Exemptions exemptions_of(const Graph& graph) {
  Exemptions exemptions;
  exempt_quantized(graph, exemptions);
  exempt_angles(graph, exemptions);
  return exemptions;
}

}  // namespace solder::passes
