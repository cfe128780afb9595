#pragma once

#include "proto.h"

namespace solder::proto {

/// Makes a Scan of `scan`, which has the inputs and outputs of a Recurrence and nothing else.
/// `body` has the nodes of its body.
void spell_as_scan(const Node& loop, onnx::GraphProto body, onnx::NodeProto& scan);

}  // namespace solder::proto
