#pragma once

#include <cstdint>

namespace solder {

/// The functions of single elements that devices implement. The formula of any other map is its
/// decomposition into these.
// clang-format off
enum class Scalar : uint8_t {
  copy, neg, abs, sign, floor, ceil, round, reciprocal, sqrt, exp, log, relu, sigmoid, erf,
  sin, cos, tan, asin, acos, atan, sinh, cosh, tanh, asinh, acosh, atanh,
  add, sub, mul, div, pow, min, max, mod, fmod,
  normal_cdf,
  add3,  ///< a + b + c
  is_nan, logical_not, logical_and, logical_or,
  equal, unequal, less, less_or_equal, greater, greater_or_equal, where,
};
// clang-format on

}  // namespace solder
