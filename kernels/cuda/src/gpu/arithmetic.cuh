// What the element-wise ops do to one element.
#pragma once

#include <cmath>
#include <type_traits>

#include "grid.cuh"

namespace solder::cuda {

template <class T>
__device__ __forceinline__ T sigmoid(T x) {
  return 1 / (1 + std::exp(-x));
}

// Integers wrap, where C++ would leave overflow undefined.
template <class T>
using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;

template <class T>
__device__ __forceinline__ T plus(T a, T b) {
  return static_cast<T>(static_cast<Wrapping<T>>(a) + static_cast<Wrapping<T>>(b));
}
template <class T>
__device__ __forceinline__ T times(T a, T b) {
  return static_cast<T>(static_cast<Wrapping<T>>(a) * static_cast<Wrapping<T>>(b));
}

template <class T>
__device__ __forceinline__ bool is_nan(T x) {
  if constexpr (std::is_floating_point_v<T>) return std::isnan(x);
  return false;
}

/// An integer divisor is not 0.
template <class T>
__device__ __forceinline__ T quotient(T a, T b) {
  return std::is_integral_v<T> && b == -1 ? times(a, b) : a / b;
}

template <class T>
__device__ __forceinline__ T power(T a, T b) {
  if (b == 2) return times(a, a);
  if constexpr (std::is_floating_point_v<T>) {
    return b == 3 ? a * a * a : std::pow(a, b);
  } else {
    if (b < 0 && a != 1 && a != -1) return 0;
    T result = 1;
    for (b = b < 0 ? b & 1 : b; b > 0; b /= 2, a = times(a, a)) {
      if (b % 2 != 0) result = times(result, a);
    }
    return result;
  }
}

/// The ops that reductions and scatters combine with. NaN wins, and any other op gives `a`.
template <class T>
__device__ __forceinline__ T combine(Scalar op, T a, T b) {
  switch (op) {
    case Scalar::add: return plus(a, b);
    case Scalar::mul: return times(a, b);
    case Scalar::min: return a < b || is_nan(a) ? a : b;
    case Scalar::max: return a > b || is_nan(a) ? a : b;
    default: return a;
  }
}

/// The ops whose result has the type of their operands.
template <class T>
__device__ __forceinline__ T compute(Scalar op, T a, T b, T c) {
  if constexpr (std::is_floating_point_v<T>) {
    switch (op) {
      case Scalar::abs: return std::abs(a);
      case Scalar::floor: return std::floor(a);
      case Scalar::ceil: return std::ceil(a);
      case Scalar::reciprocal: return 1 / a;
      case Scalar::sqrt: return std::sqrt(a);
      case Scalar::exp: return std::exp(a);
      case Scalar::log: return std::log(a);
      case Scalar::sin: return std::sin(a);
      case Scalar::cos: return std::cos(a);
      case Scalar::tan: return std::tan(a);
      case Scalar::asin: return std::asin(a);
      case Scalar::acos: return std::acos(a);
      case Scalar::atan: return std::atan(a);
      case Scalar::sinh: return std::sinh(a);
      case Scalar::cosh: return std::cosh(a);
      case Scalar::asinh: return std::asinh(a);
      case Scalar::acosh: return std::acosh(a);
      case Scalar::atanh: return std::atanh(a);
      case Scalar::round: return std::nearbyint(a);
      case Scalar::tanh: return std::tanh(a);
      case Scalar::sigmoid: return sigmoid(a);
      case Scalar::erf: return std::erf(a);
      default: break;
    }
  }
  switch (op) {
    case Scalar::neg: return times(a, T{-1});
    case Scalar::abs: return a < 0 ? times(a, T{-1}) : a;
    case Scalar::sign: return a < 0 ? -1 : (a > 0 ? 1 : a);
    case Scalar::relu: return a < 0 ? 0 : a;
    case Scalar::add3: return plus(plus(a, b), c);
    case Scalar::sub: return plus(a, times(b, T{-1}));
    case Scalar::div: return quotient(a, b);
    case Scalar::pow: return power(a, b);
    default: return combine(op, a, b);
  }
}

}  // namespace solder::cuda
