// Adding state, and asking a graph for it.
#include "training/state.h"

#include <algorithm>

#include "solder/ir/scaling.h"
#include "solder/passes/training.h"

namespace solder {

Expr passes::new_state(Builder& builder, StateRole role, Tensor first, std::string owner) {
  return builder(add_state(builder.graph(), role, std::move(first), std::move(owner)));
}

void passes::add_next(Expr state, Expr next) {
  Builder& builder = state.builder();
  if (const Value* real = unscaled(state.value()); real != state.value()) {
    const Expr scaling = builder(real->producer()->input(1));
    declare_state(builder.graph(), scaling.value(), StateRole::weight_scaling, state->name());
    const Exprs scaled = emit("ScaleToFloat16", {next, scaling}, {}, {true, true});
    add_next(scaling, scaled[1]);
    next = scaled[0];
  }
  set_next(builder.graph(), *state.value(), next.value());
}

bool is_training_graph(const Graph& graph) {
  return std::ranges::any_of(state_rows(graph), [](const StateRow& row) {
    return (row.gradient && row.input->stored()) || (row.next && !is_fp8(row.role));
  });
}

Values differentiated_inputs(const Graph& graph) {
  Values inputs;
  for (const StateRow& row : state_rows(graph)) {
    if (row.gradient && row.input->stored()) inputs.push_back(row.input);
  }
  return inputs;
}

std::vector<std::pair<Value*, size_t>> state_of(const Graph& graph) {
  std::vector<std::pair<Value*, size_t>> pairs;
  for (const StateRow& row : state_rows(graph)) {
    if (row.next) pairs.emplace_back(row.input, *row.next);
  }
  return pairs;
}

}  // namespace solder
