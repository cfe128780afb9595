// What the element-wise ops do to one element.
#pragma once

#include <cmath>
#include <numbers>
#include <type_traits>

#include "grid.cuh"
#include "solder/kernels/normal_tail.h"

namespace solder::cuda {

template <class T>
__device__ __forceinline__ T sigmoid(T x) {
  return 1 / (1 + std::exp(-x));
}

template <class... Rest>
__device__ __forceinline__ float polynomial(float x, double highest, Rest... rest) {
  auto result = static_cast<float>(highest);
  ((result = std::fma(result, x, static_cast<float>(rest))), ...);
  return result;
}

struct Activated {
  float value, slope;
};

__device__ __forceinline__ Activated activate(Activation activation, float x) {
  constexpr float kRoot = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;  // √(2/π)
  constexpr float kCubic = 0.044715F;
  constexpr float kLog2e = std::numbers::log2e;
  // Much shorter than `sigmoid`, and a few units in the last place less exact.
  const auto logistic = [](float u) { return __fdividef(1, 1 + std::exp2(u * -kLog2e)); };
  switch (activation.kind) {
    case Activation::relu: return {x < 0 ? 0 : x, x > 0 ? 1.0F : 0.0F};
    case Activation::gelu: {
      const float bell = std::exp2(x * x * (-kLog2e / 2));
      const float t = __fdividef(1, std::fma(kNormalTailSlope, std::abs(x), 1.0F));
      const float tail = bell * t * polynomial(t, SOLDER_NORMAL_TAIL_COEFFICIENTS);
      const float cdf = x < 0 ? tail : 1 - tail;
      return {x * cdf, std::fma(x * (kRoot / 2), bell, cdf)};
    }
    case Activation::gelu_tanh: {
      // (1 + tanh u) / 2
      const float cdf = logistic(x * polynomial(x * x, 2 * kRoot * kCubic, 2 * kRoot));
      const float growth = polynomial(x * x, 6 * kRoot * kCubic, 2 * kRoot);
      return {x * cdf, std::fma(x * cdf * (1 - cdf), growth, cdf)};
    }
    case Activation::swish: {
      const float gate = logistic(activation.alpha * x);
      return {x * gate, std::fma(activation.alpha * x * gate, 1 - gate, gate)};
    }
    default: return {x, 1};
  }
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
    case Scalar::by_slope: return b == 0 ? 0 : times(a, b);
    case Scalar::div: return quotient(a, b);
    case Scalar::pow: return power(a, b);
    default: return combine(op, a, b);
  }
}

}  // namespace solder::cuda
