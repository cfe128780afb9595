// Which functions of single elements have vector code.
#pragma once

#include <optional>

#include "solder/ir/scalar.h"
#include "vector_kernels.h"

namespace solder::cpu {

std::optional<Unary> unary_for(std::optional<Scalar> scalar);
std::optional<Binary> binary_for(std::optional<Scalar> scalar);

}  // namespace solder::cpu
