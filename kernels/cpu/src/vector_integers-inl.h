// Quantizing, and what follows a product of integers. Included once for each instruction set.
#if defined(SOLDER_VECTOR_INTEGERS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef SOLDER_VECTOR_INTEGERS_INL
#undef SOLDER_VECTOR_INTEGERS_INL
#else
#define SOLDER_VECTOR_INTEGERS_INL
#endif

#include "vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace solder::cpu::HWY_NAMESPACE {

HWY_FLATTEN inline Span span_with_zero(const float* x, int64_t count) {
  V least = splat(0);
  V most = splat(0);
  V nans = splat(0);
  for_vectors(count, [&](auto at) HWY_ATTR {
    const V v = at.load(x);
    least = hn::Min(least, v);
    most = hn::Max(most, v);
    nans = hn::IfThenElse(hn::IsNaN(v), v, nans);
  });
  const float nan_or_zero = hn::ReduceSum(kFloats, nans);
  return {hn::ReduceMin(kFloats, least) + nan_or_zero, hn::ReduceMax(kFloats, most) + nan_or_zero};
}

HWY_FLATTEN inline void quantize(const Quantizer& how, const float* x, int64_t count, uint8_t* y) {
  const hn::Rebind<uint8_t, Floats> bytes;
  const V scale = splat(how.scale);
  const V least = splat(how.lowest - how.zero);
  const V most = splat(how.lowest + UINT8_MAX - how.zero);
  const auto zero = hn::Set(kIntegers, how.zero);
  for_vectors(count, [&](auto at) HWY_ATTR {
    const V ratio = at.load(x) / scale;
    const V within = hn::IfThenElse(ratio > least, hn::Min(ratio, most), least);
    const auto codes = hn::BitCast(hn::RebindToUnsigned<Floats>(), hn::NearestInt(within) + zero);
    at.store(bytes, hn::TruncateTo(bytes, codes), y);
  });
}

HWY_FLATTEN inline void settle_sums(const IntegerRow& row, int64_t count, int32_t* sums) {
  const IntegerRow own = row;
  const auto row_sum = hn::Set(kIntegers, own.row_sum);
  for_vectors(count, [&](auto at) HWY_ATTR {
    auto sum = at.load(kIntegers, sums) + at.load(kIntegers, own.offsets);
    if (own.zeros) sum -= row_sum * at.load(kIntegers, own.zeros);
    if (own.scales) sum = hn::BitCast(kIntegers, hn::ConvertTo(kFloats, sum) * at.load(own.scales));
    at.store(kIntegers, sum, sums);
  });
}

}  // namespace solder::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
