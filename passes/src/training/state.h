#pragma once

#include "solder/ir/builder.h"
#include "solder/ir/state.h"

namespace solder::passes {

Expr new_state(Builder& builder, StateRole role, Tensor first, std::string owner = {});
/// For a scaled tensor, `next` is in float32, and is scaled anew.
void add_next(Expr state, Expr next);

/// Whether it is an optimizer's, whose second operand is a gradient.
inline bool is_update(const Node& node) { return node.is("SGD") || node.is("AdamW"); }

}  // namespace solder::passes
