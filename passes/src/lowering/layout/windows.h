// Convolutions, pooling and their gradients, with the channels last.
#pragma once

#include "lowering/layout/turner.h"
#include "solder/passes/lowering.h"

namespace solder::passes {

/// Whether it is one of those.
bool is_window(const Node& node);
/// What replaces it, if the device then has a kernel and gains. `sized` has the first sizes.
std::optional<Exprs> turn_window(Builder& builder, const Node& node, const Node& sized,
                                 Turner& turner, const LoweringTarget& target);

}  // namespace solder::passes
