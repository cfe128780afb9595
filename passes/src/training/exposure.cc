// Bringing a model's layers and weights into its own graph, where training sees them.
#include <algorithm>
#include <array>

#include "solder/ir/gradient.h"
#include "solder/ir/recurrence.h"
#include "solder/passes/training.h"
#include "training/calls.h"
#include "training/weights.h"

namespace solder {
namespace passes {
namespace {

bool is_operand_of_a_layer(const Use& use) {
  if (!use.node || use.index == 0) return false;
  if (is_recurrent(*use.node)) return use.index <= RecurrentInput::b;
  const std::string& op = use.node->op();
  return op.ends_with("Normalization") || op.find("Conv") != std::string::npos ||
         op.find("Linear") != std::string::npos || op == "Gemm" || op == "MatMul" || op == "PRelu";
}

/// For a constant of a model that has no other weights.
bool looks_like_a_weight(const Value& value) {
  const std::string& name = value.name();
  const auto has = [&](const char* word) { return name.find(word) != std::string::npos; };
  const auto takes_gradient = [](const Use& use) {
    return use.node && carries_gradient(*use.node, use.index);
  };
  // PyTorch's own exporters keep their parameters in initializers.
  if (name.starts_with('/') || value.type().rank() == 0 ||
      std::ranges::none_of(value.uses(), takes_gradient))
    return false;
  if (std::ranges::any_of(std::array{"weight", "bias", ".w_", ".b_"}, has) ||
      std::ranges::any_of(value.uses(), is_operand_of_a_layer))
    return true;
  return value.stored()->size() > 1 && !is_anonymous(value) && !has("onstant");
}

}  // namespace
}  // namespace passes

void expose_to_training(Graph& graph, const GradOptions& options) {
  passes::inline_local_functions(graph);
  const Values sources = graph.sources();
  const bool has_weights = std::ranges::any_of(sources, [](const Value* x) {
    return passes::may_be_weight(*x) && !x->stored()->sizes().empty();
  });
  bool has_changed = false;
  for (Value* value : sources) {
    const std::string name = value->name();
    if (value->origin() != Origin::literal || !is_float(value->dtype()) || name.empty()) continue;
    if (std::ranges::count(options.parameters, name) == 0 &&
        (has_weights || !passes::looks_like_a_weight(*value)))
      continue;
    graph.rename(value, "");
    graph.replace_all_uses(value, graph.add_initializer(name, *value->stored()));
    has_changed = true;
  }
  if (has_changed) graph.release_unused();
}

}  // namespace solder
