#pragma once

#include "solder/ir/graph.h"

namespace solder::passes {

/// The names of what the exporter made a weight from, such as `encoder.layer.0.query.weight`. None
/// if it kept its name, or nothing tells.
std::vector<std::string> aliases_of(const Value& weight);

/// The floating-point initializers that nobody means to train: the statistics of a batch norm or of
/// the data, class weights, masks, and what the exporter marks as a buffer or computed from no
/// weight.
Values non_weights(const Graph& graph);

}  // namespace solder::passes
