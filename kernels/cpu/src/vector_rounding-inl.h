// To and from the narrow floating-point types. Included once for each instruction set.
#if defined(SOLDER_VECTOR_ROUNDING_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef SOLDER_VECTOR_ROUNDING_INL
#undef SOLDER_VECTOR_ROUNDING_INL
#else
#define SOLDER_VECTOR_ROUNDING_INL
#endif

#include <bit>

#include "vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace solder::cpu::HWY_NAMESPACE {

HWY_FLATTEN inline void widen(DType dtype, const uint16_t* x, int64_t count, float* y) {
  for_vectors(count, [&](auto at) HWY_ATTR {
    at.store(dtype == DType::float16 ? at.load(reinterpret_cast<const Float16*>(x))
                                     : at.load(reinterpret_cast<const Bfloat16*>(x)),
             y);
  });
}

HWY_FLATTEN inline void narrow(DType dtype, const float* x, int64_t count, uint16_t* y) {
  if (dtype == DType::float16 && !kConvertsFloat16) {
    for (int64_t i = 0; i < count; ++i) y[i] = std::bit_cast<uint16_t>(static_cast<_Float16>(x[i]));
    return;
  }
  const hn::Rebind<uint16_t, Floats> words;
  for_vectors(count, [&](auto at) HWY_ATTR {
    const auto as = [&]<class Half>(Half) HWY_ATTR {
      return hn::BitCast(words, hn::DemoteTo(hn::Rebind<Half, Floats>(), at.load(x)));
    };
    at.store(words, dtype == DType::float16 ? as(hwy::float16_t()) : as(hwy::bfloat16_t()), y);
  });
}

// As integers, magnitudes keep their order, and NaN comes last.
HWY_FLATTEN inline float amax(const float* x, int64_t count) {
  auto most = hn::Zero(kIntegers);
  for_vectors(count, [&](auto at) HWY_ATTR {
    most = hn::Max(most, hn::BitCast(kIntegers, hn::Abs(at.load(x))));
  });
  return std::bit_cast<float>(hn::ReduceMax(kIntegers, most));
}

// Adding a number whose last bit is worth one step of the narrow type rounds to that step.
HWY_FLATTEN inline void round_to_float8(DType dtype, const float* x, float scale, float inverse,
                                        int64_t count, float* y) {
  const bool is_e4m3 = dtype == DType::float8e4m3;
  const V most = splat(largest(dtype));
  const V least_normal = splat(is_e4m3 ? 0x1p-6 : 0x1p-14);
  const V spare_bits = splat(is_e4m3 ? 0x1p20 : 0x1p21);
  for_vectors(count, [&](auto at) HWY_ATTR {
    const V scaled = at.load(x) * splat(scale);
    const V size = hn::IfThenElse(hn::Abs(scaled) > most, most, hn::Abs(scaled));
    const V big = hn::Max(hn::And(size, splat(INFINITY)), least_normal) * spare_bits;
    at.store(hn::CopySign(size + big - big, scaled) * splat(inverse), y);
  });
}

}  // namespace solder::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
