#pragma once

#include "solder/ir/builder.h"

// A 16-bit node with no kernel computes in float32, and rounds only its results.

namespace solder {

/// Whether it does arithmetic on a 16-bit float.
bool should_widen(const Node& node);
/// The same op between casts. The results are in the slots of its outputs.
Exprs in_float32(Builder& builder, const Node& node);

}  // namespace solder
