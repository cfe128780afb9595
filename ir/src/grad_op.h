#pragma once

#include "solder/ir/op.h"

namespace solder {

/// The definition of `<forward>Grad`. `forward` must outlive it.
OpDef grad_op(const OpDef& forward);

/// The name of operand `i`, with no mark: "b" for "b?", and "x0", "x1" for "x...".
std::string operand_name(const std::vector<std::string>& names, size_t i);

}  // namespace solder
