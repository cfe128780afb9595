#pragma once

#include "solder/ir/graph.h"

namespace solder::passes {

/// Runs the grad ops on gradients times a dynamic scale, so that small ones survive float16. Does
/// nothing if the graph does not train, or has a scale already. Throws if it trains without grad
/// ops.
void scale_loss(Graph& graph);

/// Where gradients add up over batches or processes, makes a loss scale follow the sums, so that
/// all of those agree on an overflow.
void watch_whole_gradients(Graph& graph);

/// If the graph has a loss scale, makes its optimizer leave out each step that overflows.
void skip_overflowing_steps(Graph& graph);

}  // namespace solder::passes
