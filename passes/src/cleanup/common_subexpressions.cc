// f(x), f(x) -> f(x).
#include <algorithm>
#include <array>
#include <unordered_map>

#include "builtin.h"
#include "solder/ir/gradient.h"

namespace solder::passes {
namespace {

/// Only constants that could not be parameters: weights that start out equal must stay apart.
void merge_constants(Graph& graph, PassReport& report) {
  constexpr size_t kLargest = 4096;
  std::unordered_map<std::string, Value*> seen;
  for (Value* value : graph.sources()) {
    const Tensor* tensor = value->constant();
    if (!tensor || tensor->byte_size() > kLargest || value->uses().empty() || value->is_output())
      continue;
    const bool may_be_weight = value->origin() == Origin::initializer &&
                               is_float(tensor->dtype()) && !tensor->sizes().empty();
    if (may_be_weight) continue;
    const auto [first, is_new] =
        seen.try_emplace(str("{} {}", value->type(), tensor->bytes()), value);
    if (is_new) continue;
    graph.replace_all_uses(value, first->second);
    ++report.rewrites;
  }
}

size_t hash_of(const Node& node) {
  size_t hash = std::hash<std::string>()(node.op());
  for (const Value* input : node.inputs()) hash = hash * 31 + std::hash<const Value*>()(input);
  return hash;
}

bool computes_the_same(const Node& a, const Node& b) {
  return a.def() == b.def() && a.inputs() == b.inputs() && a.attributes() == b.attributes() &&
         (!a.def()->variadic_outputs() || a.spec().outputs == b.spec().outputs);
}

/// Returns the node that replaces both, or null.
Node* merge_nodes(Graph& graph, Node* first, Node* second) {
  Node* merged = nullptr;
  const auto reason = try_rewrite(graph, std::array{first, second}, [&](Builder& builder) {
    NodeSpec spec = first->spec();
    spec.outputs.resize(std::max(spec.outputs.size(), second->outputs().size()));
    for (size_t slot = 0; slot < spec.outputs.size(); ++slot)
      spec.outputs[slot] = first->output(slot) || second->output(slot);
    const Exprs outputs = builder.add(std::move(spec));
    merged = builder.added().back();
    Rewrite rewrite;
    for (const Node* node : {first, second}) {
      for (Value* old : node->outputs()) {
        if (old) rewrite.replacements.emplace_back(old, outputs[old->slot()]);
      }
    }
    return rewrite;
  });
  return reason ? nullptr : merged;
}

void merge_duplicates(Graph& graph, PassReport& report) {
  merge_constants(graph, report);
  std::unordered_map<size_t, std::vector<Node*>> seen;
  for (Node* node : graph.nodes()) {
    // Grad ops and their sums follow their forward ops.
    const auto is_term = [](const Value* x) {
      return x && x->producer() && is_grad(*x->producer());
    };
    // Each output that copies a value needs a node of its own in the file.
    const bool names_output = node->is("Identity") && node->output() && node->output()->is_output();
    if (node->erased() || node->is_kept() || names_output || !is_pure(*node) || is_grad(*node) ||
        std::ranges::any_of(node->inputs(), is_term))
      continue;
    std::vector<Node*>& candidates = seen[hash_of(*node)];
    const auto same = std::ranges::find_if(
        candidates, [&](const Node* earlier) { return computes_the_same(*earlier, *node); });
    if (Node* merged = same == candidates.end() ? nullptr : merge_nodes(graph, *same, node)) {
      *same = merged;
      ++report.rewrites;
    } else {
      candidates.push_back(node);
    }
  }
}

}  // namespace

Pass common_subexpressions() {
  return {"common_subexpressions",
          "Compute equal values once",
          {},
          [](Graph& graph, PassReport& report) {
            // A merge replaces the earlier node too, so readers of that one are compared again.
            size_t before = 0;
            do {
              before = report.rewrites;
              merge_duplicates(graph, report);
              graph.release_unused();
            } while (report.rewrites != before);
            if (report.rewrites > 0) infer_types(graph);
          }};
}

}  // namespace solder::passes
