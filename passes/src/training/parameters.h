#pragma once

#include "solder/passes/training.h"

namespace solder::passes {

/// `mark_parameters`, giving the values.
Values mark(Graph& graph, const GradOptions& options);
std::vector<std::string> names_of(const Values& values);
/// Whether an op reads it as state, such as a scale with its history.
bool is_state(const Value* value);

}  // namespace solder::passes
