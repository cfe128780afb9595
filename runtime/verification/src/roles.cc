// What a comparison may allow for, as the ops and types of the graphs tell it.
#include "roles.h"

#include <algorithm>
#include <unordered_set>

#include "solder/ir/gradient.h"
#include "solder/ir/state.h"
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

void add_state_roles(const StateTable& table, Roles& roles) {
  static const std::map<StateRole, const char*> kKinds = {
      {StateRole::parameter, "a weight"},
      {StateRole::momentum, "a momentum"},
      {StateRole::first_moment, "a first moment"},
      {StateRole::second_moment, "a second moment"},
      {StateRole::accumulator, "a sum of gradients"}};
  for (const auto& [name, entry] : table) {
    if (roles.backward.contains(entry.gradient)) roles.kinds[entry.gradient] = Roles::kGradient;
    if (!roles.backward.contains(entry.next)) continue;
    if (kKinds.contains(entry.role)) roles.kinds[entry.next] = kKinds.at(entry.role);
    if (entry.role == StateRole::first_moment && table.contains(entry.owner))
      roles.first_moments[table.at(entry.owner).next] = entry.next;
  }
}

}  // namespace

Roles Roles::of(const Graph& original, const Graph& changed) {
  Roles roles;
  for (const Graph* graph : {&original, &changed}) {
    roles.backward.merge(outputs_after(*graph, is_grad));
    add_state_roles(graph->header().state, roles);
  }
  for (const StateRow& row : state_rows(changed)) {
    if (row.next) roles.state.insert(changed.outputs()[*row.next].name);
    if (row.role == StateRole::weight_scaling) roles.with_scaled_weights = &changed;
  }
  return roles;
}

std::string Roles::kind_of(const std::string& output) const {
  return kinds.contains(output) ? kinds.at(output) : str("output {}", output);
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
