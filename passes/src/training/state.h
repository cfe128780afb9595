#pragma once

#include "solder/ir/builder.h"

namespace solder::passes {

/// Adds an input with a default.
Expr add_state(Builder& builder, const std::string& name, Tensor first);
/// Adds the output `<state>.next`. For a scaled tensor, `next` is in float32, and is scaled anew.
void add_next(Expr state, Expr next);

}  // namespace solder::passes
