// Linear(x, wq), Linear(x, wk), Linear(x, wv) -> Split(Linear(x, [wq wk wv])), for one attention.
#include <algorithm>

#include "fusion/stages.h"
#include "solder/ir/op.h"

namespace solder::passes {
namespace {

/// The Linear with stored weights that `value` comes from by way of moves, rotations and norms.
Node* projection_behind(const Value* value, int steps = 12) {
  Node* node = value ? value->producer() : nullptr;
  if (!node || !node->def() || steps == 0) return nullptr;
  if (node->is("Linear"))
    return node->input(1)->stored() && node->input(1)->type().is_static() ? node : nullptr;
  if (!node->def()->moves_data && !node->is("Add") && !node->is("Mul") &&
      !node->is("RotaryEmbedding") && !node->op().ends_with("Normalization"))
    return nullptr;
  for (const Value* input :
       std::span(node->inputs()).first(std::min<size_t>(node->inputs().size(), 2))) {
    if (Node* found = projection_behind(input, steps - 1)) return found;
  }
  return nullptr;
}

Rewrite merged(Builder& builder, const std::vector<Node*>& linears) {
  const Exprs layer = side_by_side(builder, {linears.begin(), linears.end()});
  Ints widths;
  for (const Node* linear : linears) widths.push_back(width_of(*linear));
  const Exprs parts = split(
      emit("Linear", {builder(linears[0]->input(0)), layer[0], layer[1]}, linears[0]->attributes()),
      -1, widths);
  Rewrite rewrite;
  for (size_t i = 0; i < parts.size(); ++i)
    rewrite.replacements.emplace_back(linears[i]->output(), parts[i]);
  return rewrite;
}

void merge_all(Graph& graph, PassReport& report) {
  for (const Node* node : graph.nodes()) {
    if (node->erased() || !(node->is("FusedAttention") || node->is("Attention"))) continue;
    std::vector<Node*> linears;
    const Node* values = projection_behind(node->input(2));
    for (size_t slot = 0; values && slot < 3; ++slot) {
      Node* linear = projection_behind(node->input(slot));
      if (linear && linear->input(0) == values->input(0) &&
          std::ranges::count(linears, linear) == 0)
        linears.push_back(linear);
    }
    if (linears.size() < 2) continue;
    if (const auto reason = try_rewrite(
            graph, linears, [&](Builder& builder) { return merged(builder, linears); })) {
      report.declined.push_back({"merge_projections", to_string(*linears[0]), *reason});
    } else {
      ++report.rewrites;
    }
  }
  graph.release_unused();
}

}  // namespace

Pass merge_projections() {
  return {"merge_projections",
          "Run an attention's Q, K and V projections as one product",
          {"fused_attention"},
          merge_all};
}

}  // namespace solder::passes
