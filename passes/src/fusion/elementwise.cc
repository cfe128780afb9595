// g(f(x, a), b) -> FusedElementwise(x, a, b), for a chain in which each result has one reader.
#include <algorithm>
#include <ranges>

#include "builtin.h"
#include "solder/ir/fused_ops.h"
#include "solder/ir/gradient.h"

namespace solder::passes {
namespace {

bool can_be_step(const Node* node) {
  return node && node->def() && !node->is_kept() &&
         ChainStep::takes(node->op(), node->inputs().size()) && is_float(node->output()->dtype());
}

/// The step before `node`, or null.
Node* previous_step(const Node& node) {
  for (const Value* input : node.inputs()) {
    const auto readers = std::ranges::count_if(
        input->uses(), [](const Use& use) { return !use.node || !is_grad(*use.node); });
    if (readers == 1 && can_be_step(input->producer()) &&
        provably_same(input->type(), node.output()->type()))
      return input->producer();
  }
  return nullptr;
}

/// `chain` has the last step first.
Expr fuse(Builder& builder, const std::vector<Node*>& chain) {
  Values inputs = {chain.back()->input(0)};
  const Value* so_far = inputs[0];
  std::vector<ChainStep> steps;
  for (const Node* node : std::views::reverse(chain)) {
    ChainStep& step = steps.emplace_back(node->op());
    if (node->inputs().size() == 2) {
      step.operand_is_left = node->input(0) != so_far;
      Value* operand = node->input(step.operand_is_left ? 0 : 1);
      step.operand = std::ranges::find(inputs, operand) - inputs.begin();
      if (step.operand == inputs.size()) inputs.push_back(operand);
    }
    so_far = node->output();
  }
  return emit("FusedElementwise", builder(inputs), {{"steps", to_string(steps)}});
}

void fuse_chains(Graph& graph, PassReport& report) {
  for (const std::vector<Node*> nodes = graph.nodes(); Node* node : std::views::reverse(nodes)) {
    std::vector<Node*> chain;
    for (Node* step = node;
         step && !step->erased() && can_be_step(step) && chain.size() < ChainStep::kMostSteps;
         step = previous_step(*step))
      chain.push_back(step);
    if (chain.size() > 1 &&
        !try_rewrite(graph, chain, [&](Builder& builder) { return fuse(builder, chain); }))
      ++report.rewrites;
  }
  graph.release_unused();
}

}  // namespace

Pass fused_elementwise() {
  return {"fused_elementwise",
          "Run chains of element-wise ops in one pass over memory",
          {},
          fuse_chains};
}

}  // namespace solder::passes
