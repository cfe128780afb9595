#pragma once

#include "solder/ir/gradient.h"

namespace solder {

/// The definition of `<forward>Grad`. `forward` must outlive it.
OpDef grad_op(const OpDef& forward);

/// The gradients that `call` wants, from `terms` back through `nodes`, which start at its inputs.
Exprs input_gradients(const GradCall& call, std::span<Node* const> nodes, GradientTerms& terms);

}  // namespace solder
