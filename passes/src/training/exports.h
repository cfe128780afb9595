#pragma once

#include "solder/ir/graph.h"

namespace solder::passes {

/// Whether the glob fits the weight's name. One that the exporter left with no name of its own also
/// goes by the node that reads it: `/encoder/layer.0/query/MatMul` is
/// `encoder.layer.0.query.weight`.
bool is_known_as(const Value& weight, const std::string& glob);

}  // namespace solder::passes
