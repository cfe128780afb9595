// Inputs that have a default.
#include <algorithm>
#include <set>

#include "solder/passes/training.h"

namespace solder {

Values weights_listed_as_inputs(const Graph& graph) {
  const auto is_initializer = [](const Value* value) {
    return value->origin() == Origin::initializer && is_float(value->dtype()) &&
           value->type().rank() > 0;
  };
  if (!state_of(graph).empty() || is_training_graph(graph) ||
      std::ranges::any_of(graph.sources(), is_initializer) ||
      std::ranges::all_of(graph.inputs(), &Value::stored))
    return {};
  Values weights;
  std::ranges::copy_if(graph.inputs(), std::back_inserter(weights), &Value::stored);
  return weights;
}

size_t freeze_defaults(Graph& graph) {
  const Values parameters = differentiated_inputs(graph);
  std::set<const Value*> changing(parameters.begin(), parameters.end());
  for (const auto& [state, next] : state_of(graph)) changing.insert(state);
  const size_t before = graph.inputs().size();
  for (Value* input : Values(graph.inputs())) {
    if (input->stored() && !changing.contains(input)) graph.make_constant(input);
  }
  infer_types(graph);
  return before - graph.inputs().size();
}

}  // namespace solder
