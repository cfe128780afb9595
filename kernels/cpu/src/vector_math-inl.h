// Loop helpers and math functions on vectors. Included once for each instruction set.
#if defined(SOLDER_VECTOR_MATH_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef SOLDER_VECTOR_MATH_INL
#undef SOLDER_VECTOR_MATH_INL
#else
#define SOLDER_VECTOR_MATH_INL
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <bit>
#include <cfloat>
#include <cmath>
#include <numbers>

#include "solder/kernels/normal_tail.h"
#include "vector_kernels.h"

HWY_BEFORE_NAMESPACE();
namespace solder::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using V = hn::Vec<Floats>;
inline constexpr Floats kFloats;
inline constexpr hn::RebindToSigned<Floats> kIntegers;
inline constexpr double kLn2High = 0.693359375;  // So short that its multiples are exact.
inline constexpr int64_t kLanes = hn::MaxLanes(kFloats);

HWY_INLINE V splat(double value) { return hn::Set(kFloats, static_cast<float>(value)); }

/// The bits of a 16-bit float.
enum class Float16 : uint16_t {};
enum class Bfloat16 : uint16_t {};
/// With no instruction for it, Highway's float16 conversion loses infinity and NaN.
inline constexpr bool kConvertsFloat16 = (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) ||
                                         (HWY_ARCH_ARM_A64 && (HWY_TARGET & HWY_ALL_NEON) != 0);

/// One vector's place in a loop: whole, or the loop's last few elements.
template <bool kWhole>
struct Place {
  int64_t index;
  size_t count = kLanes;

  /// Lanes beyond the end are 0.
  template <class D>
  HWY_INLINE hn::Vec<D> load(D d, const hn::TFromD<D>* array) const {
    return kWhole ? hn::LoadU(d, array + index) : hn::LoadN(d, array + index, count);
  }
  template <class D>
  HWY_INLINE void store(D d, hn::Vec<D> v, hn::TFromD<D>* array) const {
    kWhole ? hn::StoreU(v, d, array + index) : hn::StoreN(v, d, array + index, count);
  }
  HWY_INLINE V load(const float* array) const { return load(kFloats, array); }
  template <class Half>
    requires std::is_enum_v<Half>
  HWY_INLINE V load(const Half* array) const {
    if constexpr (std::is_same_v<Half, Float16> && !kConvertsFloat16) {
      float lanes[kLanes] = {};
      for (size_t i = 0; i < count; ++i) lanes[i] = std::bit_cast<_Float16>(array[index + i]);
      return hn::LoadU(kFloats, lanes);
    }
    const hn::Rebind<uint16_t, Floats> words;
    const hn::Rebind<
        std::conditional_t<std::is_same_v<Half, Float16>, hwy::float16_t, hwy::bfloat16_t>, Floats>
        halves;
    return hn::PromoteTo(
        kFloats, hn::BitCast(halves, load(words, reinterpret_cast<const uint16_t*>(array))));
  }
  HWY_INLINE void store(V v, float* array) const { store(kFloats, v, array); }
  HWY_INLINE V within(V v, V beyond) const {
    return kWhole ? v : hn::IfThenElse(hn::FirstN(kFloats, count), v, beyond);
  }
};

template <class Body>
HWY_INLINE void for_vectors(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(Place<true>{i, kLanes});
  if (i < count) body(Place<false>{i, static_cast<size_t>(count - i)});
}

/// Sums `term(place)`: short runs in float32, and those in float64.
template <class Term>
HWY_INLINE double total(int64_t count, Term term) {
  constexpr int64_t kRun = 32 * kLanes;
  double result = 0;
  for (int64_t first = 0; first < count; first += kRun) {
    V run = splat(0);
    for_vectors(std::min(kRun, count - first), [&](auto at) HWY_ATTR {
      at.index += first;
      run += at.within(term(at), splat(0));
    });
    result += hn::ReduceSum(kFloats, run);
  }
  return result;
}

/// Coefficients go from the highest power down.
template <class... Rest>
HWY_INLINE V polynomial(V x, double highest, Rest... rest) {
  V result = splat(highest);
  ((result = hn::MulAdd(result, x, splat(rest))), ...);
  return result;
}

HWY_INLINE V keep_nan(V x, V result) { return hn::IfThenElse(hn::IsNaN(x), x, result); }
/// NaN if either is.
HWY_INLINE V greater_of(V a, V b) {
  return hn::Or(hn::Max(a, b), hn::VecFromMask(kFloats, hn::IsEitherNaN(a, b)));
}

/// exp(x) = 2·half_power·(1 + fraction), for x in [-87.6, 89]. Below -87 that is 0.
struct Exponential {
  V half_power, fraction;

  HWY_INLINE explicit Exponential(V x) {
    constexpr double kRounder = 0x1.8p23 + 126;  // Leaves a biased exponent in the lowest bits.
    const V biased = hn::MulAdd(x, splat(std::numbers::log2e), splat(kRounder));
    const V n = biased - splat(kRounder);
    const V r =
        hn::NegMulAdd(n, splat(std::numbers::ln2 - kLn2High), hn::NegMulAdd(n, splat(kLn2High), x));
    half_power = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kIntegers, biased)));
    fraction = hn::MulAdd(
        r * r, polynomial(r, 0.00139336837, 0.00836320335, 0.0416664646, 0.166665768, 0.5), r);
  }
};

// These keep NaN.
HWY_INLINE V at_least(V x, double bound) {
  return hn::IfThenElse(x < splat(bound), splat(bound), x);
}
HWY_INLINE V at_most(V x, double bound) {
  return hn::IfThenElse(x > splat(bound), splat(bound), x);
}

/// For x up to 89.
HWY_INLINE V bounded_exp(V x) {
  const Exponential e(at_least(x, -87.6));
  return e.half_power * hn::MulAdd(e.fraction, splat(2), splat(2));
}
HWY_INLINE V exp(V x) { return bounded_exp(at_most(x, 89)); }

HWY_INLINE V tanh(V x) {
  const Exponential e(at_most(hn::Abs(x + x), 20));
  const V half_expm1 = hn::MulAdd(e.half_power, e.fraction, e.half_power - splat(0.5));
  return hn::CopySignToAbs(half_expm1 / (half_expm1 + splat(1)), x);
}
HWY_INLINE V cosh(V x) {
  const V power = bounded_exp(hn::Abs(x));
  return hn::MulAdd(splat(0.5), power, splat(0.5) / power);
}
HWY_INLINE V sigmoid(V x) { return splat(1) / (splat(1) + exp(hn::Neg(x))); }

/// `fast(x)` where `low <= x <= high`, and the C library's result for any other lane.
template <class Fast>
HWY_INLINE V within(V x, double low, double high, Fast fast, float (*exact)(float)) {
  if (HWY_LIKELY(hn::AllTrue(kFloats, hn::And(x >= splat(low), x <= splat(high))))) return fast(x);
  HWY_ALIGN float given[kLanes];
  HWY_ALIGN float result[kLanes];
  hn::Store(x, kFloats, given);
  hn::Store(fast(hn::Clamp(x, splat(low), splat(high))), kFloats, result);
  for (int64_t i = 0; i < kLanes; ++i) {
    if (!(given[i] >= static_cast<float>(low) && given[i] <= static_cast<float>(high)))
      result[i] = exact(given[i]);
  }
  return hn::Load(kFloats, result);
}

/// Φ(-|x|), given exp(-x²/2).
HWY_INLINE V normal_tail(V x, V bell) {
  const V t = splat(1) / hn::MulAdd(hn::Abs(x), splat(kNormalTailSlope), splat(1));
  return bell * t * polynomial(t, SOLDER_NORMAL_TAIL_COEFFICIENTS);
}

HWY_INLINE V erf(V x) {
  const V square = x * x;
  const V tail = normal_tail(x * splat(std::numbers::sqrt2), bounded_exp(hn::Neg(square)));
  const V far = hn::CopySignToAbs(hn::NegMulAdd(splat(2), tail, splat(1)), x);
  // Near 0 that difference cancels, so the Taylor series takes over.
  const V near =
      x * splat(2 * std::numbers::inv_sqrtpi) *
      polynomial(square, 1.0 / 9360, -1.0 / 1320, 1.0 / 216, -1.0 / 42, 0.1, -1.0 / 3, 1);
  return hn::IfThenElse(square < splat(0.36), near, far);
}

struct Activated {
  V value;
  V slope;
};

/// Calls `step(i)` for each of `kCount` vectors. Written step by step, their long chains overlap.
template <int kCount, class Step>
HWY_INLINE void each(Step step) {
  HWY_UNROLL(8)
  for (int i = 0; i < kCount; ++i) step(i);
}

template <int kCount, class... Rest>
HWY_INLINE void polynomials(const V (&x)[kCount], V (&y)[kCount], double highest, Rest... rest) {
  each<kCount>([&](int i) HWY_ATTR { y[i] = splat(highest); });
  const auto next = [&](double coefficient) HWY_ATTR {
    each<kCount>([&](int i) HWY_ATTR { y[i] = hn::MulAdd(y[i], x[i], splat(coefficient)); });
  };
  (next(rest), ...);
}

template <int kCount>
HWY_INLINE void gelus(const V (&x)[kCount], Activated (&y)[kCount]) {
  constexpr double kRounder = 0x1.8p23 + 127;  // Leaves a biased exponent in the lowest bits.
  // exp(-x²/2) = 2ⁿ·exp(-r/2), where n = -127 stands for 0.
  V r[kCount], power[kCount], bell[kCount], tail[kCount];
  each<kCount>([&](int i) HWY_ATTR {
    const V square = hn::Min(x[i] * x[i], splat(176));
    const V biased = hn::MulAdd(square, splat(-std::numbers::log2e / 2), splat(kRounder));
    const V n = biased - splat(kRounder);
    r[i] = hn::MulAdd(n, splat(2 * (std::numbers::ln2 - kLn2High)),
                      hn::MulAdd(n, splat(2 * kLn2High), square));
    power[i] = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kIntegers, biased)));
  });
  polynomials(r, bell, 1.0 / 46080, -1.0 / 3840, 1.0 / 384, -1.0 / 48, 1.0 / 8, -1.0 / 2, 1);
  each<kCount>([&](int i) HWY_ATTR {
    bell[i] *= power[i];
    r[i] = splat(1) / hn::MulAdd(hn::Abs(x[i]), splat(kNormalTailSlope), splat(1));
  });
  polynomials(r, tail, SOLDER_NORMAL_TAIL_COEFFICIENTS);
  each<kCount>([&](int i) HWY_ATTR {
    tail[i] *= bell[i] * r[i];
    const V cdf = hn::IfNegativeThenElse(x[i], tail[i], splat(1) - tail[i]);
    y[i] = {x[i] * cdf,
            hn::MulAdd(x[i] * splat(std::numbers::inv_sqrtpi / std::numbers::sqrt2), bell[i], cdf)};
  });
}

template <Activation::Kind kActivation>
HWY_INLINE Activated activate(V x, V alpha) {
  constexpr double kRoot = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;  // √(2/π)
  if constexpr (kActivation == Activation::relu) {
    return {hn::IfThenZeroElse(x < splat(0), x), hn::IfThenElseZero(x > splat(0), splat(1))};
  } else if constexpr (kActivation == Activation::gelu) {
    Activated y[1];
    gelus({x}, y);
    return y[0];
  } else if constexpr (kActivation == Activation::gelu_tanh) {
    // (1 + tanh u) / 2 is sigmoid(2u).
    const V square = x * x;
    const V cdf = sigmoid(x * polynomial(square, 2 * kRoot * 0.044715, 2 * kRoot));
    const V steepness = polynomial(square, 6 * kRoot * 0.044715, 2 * kRoot);
    return {x * cdf, hn::MulAdd(x * cdf * (splat(1) - cdf), steepness, cdf)};
  } else if constexpr (kActivation == Activation::swish) {
    const V gate = sigmoid(x * alpha);
    return {x * gate, hn::MulAdd(x * gate * (splat(1) - gate), alpha, gate)};
  } else {
    return {x, splat(1)};
  }
}

/// Calls `body` with the activation as a compile-time constant.
template <class Body>
HWY_INLINE void with_activation(Activation activation, Body body) {
  using enum Activation::Kind;
  switch (activation.kind) {
    case none: return body(std::integral_constant<Activation::Kind, none>());
    case relu: return body(std::integral_constant<Activation::Kind, relu>());
    case gelu: return body(std::integral_constant<Activation::Kind, gelu>());
    case gelu_tanh: return body(std::integral_constant<Activation::Kind, gelu_tanh>());
    case swish: return body(std::integral_constant<Activation::Kind, swish>());
  }
}

/// A slope of 0 stops even a gradient that is not finite.
HWY_INLINE V by_slope(V gradient, V slope) {
  return hn::IfThenZeroElse(hn::Eq(slope, splat(0)), gradient * slope);
}

}  // namespace solder::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
