// How an H100's tensor cores sum FP8 products: with 14 bits, where the manual says float32.
#pragma once

#include <algorithm>
#include <cmath>

#include "solder/ir/dtype.h"

namespace solder::emulator {

struct Fp8Vector {
  const float* elements;
  DType dtype;

  int exponent(int64_t i) const {
    return std::max(std::ilogb(elements[i]), dtype == DType::float8e4m3 ? -6 : -14);
  }
};

/// An instruction adds 32 products to the sum so far. It cuts each term 13 bits below the largest
/// exponent, and then the result 13 bits below its own. Every 128 products go on to a float32
/// total.
inline double hopper_dot(Fp8Vector a, Fp8Vector b, int64_t count) {
  const auto cut = [](double x, int exponent) {
    return std::ldexp(std::trunc(std::ldexp(x, 13 - exponent)), exponent - 13);
  };
  const auto is_ordinary = [](double x) { return x != 0 && std::isfinite(x); };
  const auto product = [&](int64_t i) { return double{a.elements[i]} * b.elements[i]; };
  float total = 0;
  double sum = 0;
  for (int64_t first = 0; first < count; first += 32) {
    const int64_t last = std::min(first + 32, count);
    int top = is_ordinary(sum) ? std::ilogb(sum) : -100;
    for (int64_t i = first; i < last; ++i) {
      if (is_ordinary(product(i))) top = std::max(top, a.exponent(i) + b.exponent(i));
    }
    sum = cut(sum, top);
    for (int64_t i = first; i < last; ++i) sum += cut(product(i), top);
    if (is_ordinary(sum)) sum = cut(sum, std::ilogb(sum));
    if (last % 128 != 0 && last != count) continue;
    total += static_cast<float>(sum);
    sum = 0;
  }
  return total;
}

}  // namespace solder::emulator
