// What a comparison may allow for, as the ops and types of the graphs tell it.
#include "verification/roles.h"

#include <algorithm>
#include <unordered_set>

#include "solder/ir/gradient.h"
#include "solder/ir/scaling.h"
#include "solder/passes/training.h"
#include "solder/runtime/verify.h"

namespace solder {
namespace {

/// The outputs that a node for which `holds` is true has a part in.
template <class Test>
std::set<std::string> outputs_after(const Graph& graph, Test holds) {
  std::unordered_set<const Value*> reached;
  const auto is_reached = [&](const Value* value) { return value && reached.contains(value); };
  for (const Node* node : graph.nodes()) {
    if (holds(*node) || std::ranges::any_of(node->inputs(), is_reached))
      reached.insert(node->outputs().begin(), node->outputs().end());
  }
  std::set<std::string> names;
  for (const Graph::Output& output : graph.outputs()) {
    if (is_reached(output.value)) names.insert(output.name);
  }
  return names;
}

struct NarrowTypes {
  bool float16 = false, bfloat16 = false, float8 = false;

  bool operator==(const NarrowTypes&) const = default;
  double tolerance() const {
    return float8 ? 0.25 : float16 || bfloat16 ? 2e-2 : Tolerance{}.relative;
  }
  NarrowTypes& add(const Node& node) {
    for (const Values* values : {&node.inputs(), &node.outputs()}) {
      for (const Value* value : *values) {
        float16 |= value && value->dtype() == DType::float16;
        bfloat16 |= value && value->dtype() == DType::bfloat16;
        float8 |= value && is_float8(value->dtype());
      }
    }
    // A layer that rounds to FP8 has a scaling for its gradient, which nothing else has.
    float8 |= node.def() && std::ranges::any_of(node.def()->backward_states,
                                                [&](size_t slot) { return node.input(slot); });
    return *this;
  }
  NarrowTypes& add(const Graph& graph) {
    for (const Node* node : graph.nodes()) add(*node);
    return *this;
  }
};

}  // namespace

Roles Roles::of(const Graph& original, const Graph& changed) {
  Roles roles;
  for (const Graph* graph : {&original, &changed}) {
    roles.backward.merge(outputs_after(*graph, is_grad));
    for (const Graph::Output& output : graph->outputs()) {
      const Node* producer = output.value->producer();
      if (producer && producer->is("AdamW") && output.value->slot() == 1)
        roles.first_moments.insert(output.name);
    }
  }
  for (const auto& [input, output] : state_of(changed))
    roles.state.insert(changed.outputs()[output].name);
  roles.has_scaled_weights = std::ranges::any_of(
      changed.nodes(), [](const Node* node) { return node->is("ScaleToFloat16"); });
  return roles;
}

std::string Roles::kind_of(const std::string& output) const {
  if (!backward.contains(output) || output.starts_with("loss_scale.") ||
      output.ends_with(".scaling.next") || is_fp8_state(output))
    return output;
  for (const char* suffix : {".grad", ".adamw.m.next", ".adamw.v.next", ".next"}) {
    if (output.ends_with(suffix)) return suffix;
  }
  return output;
}

bool gains_a_narrow_type(const Graph& original, const Graph& changed) {
  return NarrowTypes().add(original) != NarrowTypes().add(original).add(changed);
}

std::set<std::string> outputs_from_narrow_types(const Graph& graph) {
  std::set<std::string> names = outputs_after(graph, [](const Node& node) {
    return !node.def() || NarrowTypes().add(node) != NarrowTypes();
  });
  for (const Graph::Output& output : graph.outputs()) {
    if (is_half(output.value->dtype())) names.insert(output.name);
  }
  return names;
}

Tolerance Tolerance::of(const Graph& a, const Graph& b, std::optional<double> relative,
                        std::optional<double> absolute) {
  return {.relative = relative.value_or(NarrowTypes().add(a).add(b).tolerance()),
          .absolute = absolute.value_or(Tolerance{}.absolute),
          .across_precisions = NarrowTypes().add(a) != NarrowTypes().add(b),
          .allows_noise = !relative && !absolute};
}

}  // namespace solder
