#pragma once

#include "solder/ir/gradient.h"

namespace solder {

/// The definition of `<forward>Grad`. `forward` must outlive it.
OpDef grad_op(const OpDef& forward);

/// The gradients that `call` wants, from `terms` back through `nodes`, which start at its inputs.
Exprs input_gradients(const GradCall& call, std::span<Node* const> nodes, GradientTerms& terms);

/// The name of operand `i`, with no mark: "b" for "b?", and "x0", "x1" for "x...".
std::string operand_name(const std::vector<std::string>& names, size_t i);

}  // namespace solder
