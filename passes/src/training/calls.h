// Calls have no gradient of their own, so training puts their bodies in their place.
#pragma once

#include "solder/ir/graph.h"

namespace solder::passes {

void inline_local_functions(Graph& graph);
/// Inlines each standard op with a function body through which `loss` depends on `parameters`.
void inline_standard_functions(Graph& graph, const Values& parameters, const std::string& loss);

}  // namespace solder::passes
