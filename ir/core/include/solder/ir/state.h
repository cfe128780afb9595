#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "solder/ir/graph.h"

// A graph's table of state says which inputs are parameters, moments, counters or scales, and which
// outputs are their gradients and next values. A name alone makes nothing state.

namespace solder {

/// An entry of the table, with what it names.
struct StateRow {
  Value* input = nullptr;
  StateRole role = StateRole::other;
  std::string owner;
  std::optional<size_t> gradient, next;  ///< Among the outputs.
};
/// In the order of the inputs.
std::vector<StateRow> state_rows(const Graph& graph);

/// The input with that role and owner, or null.
Value* find_state(const Graph& graph, StateRole role, std::string_view owner = {});
/// Null if it has none.
Value* next_of(const Graph& graph, const Value& state);

/// Makes an input of `value`, and enters it in the table.
void declare_state(Graph& graph, Value* value, StateRole role, std::string owner = {});
/// The same for a new input. It is named after its owner and role, as `W.adamw.m` is, with a number
/// if that name is taken.
Value* add_state(Graph& graph, StateRole role, Tensor first, std::string owner = {});
/// Adds or replaces the output `W.next`. An input that is not in the table joins it.
void set_next(Graph& graph, const Value& state, Value* next);
/// Adds the output `W.grad`. Throws if the model has an output of that name.
void add_gradient(Graph& graph, const Value& parameter, Value* gradient);
void remove_gradients(Graph& graph);

/// The table that the names of the inputs and outputs suggest.
StateTable state_by_names(const Graph& graph);

inline bool is_fp8(StateRole role) {
  return role == StateRole::fp8_input || role == StateRole::fp8_weight ||
         role == StateRole::fp8_gradient;
}
/// Whether it is the optimizer's, with a number for each of its parameter's.
inline bool is_moment(StateRole role) {
  return role == StateRole::momentum || role == StateRole::first_moment ||
         role == StateRole::second_moment;
}
/// Whether only the last batch of a step changes it.
inline bool waits_for_last_batch(StateRole role) {
  return role == StateRole::parameter || is_moment(role) || role == StateRole::step_count ||
         role == StateRole::weight_scaling || role == StateRole::loss_scale ||
         role == StateRole::good_steps || role == StateRole::skipped_steps;
}
/// Whether it is zero between the steps of a trainer.
inline bool is_accumulating(StateRole role) {
  return role == StateRole::accumulator || role == StateRole::accumulated_weight;
}

}  // namespace solder
