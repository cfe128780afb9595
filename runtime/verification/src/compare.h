#pragma once

#include "roles.h"
#include "solder/runtime/verify.h"

namespace solder {

/// For each output, how far rounding alone may move it. Infinite where that decides it.
using Noise = std::map<std::string, double>;

/// Allows `noise` on top of the tolerance.
Difference compare(const Tensors& expected, const Tensors& actual, const Tolerance& tolerance,
                   const Roles& roles, const Noise& noise = {});
Difference worse(const Difference& a, const Difference& b);
Difference mismatch(const std::string& output, std::string how);
/// The largest finite magnitude.
double largest_finite(const Tensor& tensor);

}  // namespace solder
