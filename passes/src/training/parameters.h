#pragma once

#include <unordered_set>

#include "solder/passes/training.h"

namespace solder::passes {

/// The values that a gradient of the loss reaches.
std::unordered_set<const Value*> reached_from(const Graph& graph, const std::string& loss);
/// `mark_parameters`, giving the values.
Values mark(Graph& graph, const GradOptions& options);
std::vector<std::string> names_of(const Values& values);
/// Whether an op reads it as state, such as a scale with its history.
bool is_state(const Value* value);

}  // namespace solder::passes
