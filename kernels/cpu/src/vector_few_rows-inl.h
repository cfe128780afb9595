// The inner loops of a product of a few rows. Included once for each instruction set.
#if defined(SOLDER_VECTOR_FEW_ROWS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef SOLDER_VECTOR_FEW_ROWS_INL
#undef SOLDER_VECTOR_FEW_ROWS_INL
#else
#define SOLDER_VECTOR_FEW_ROWS_INL
#endif

#include "vector_gemm-inl.h"

HWY_BEFORE_NAMESPACE();
namespace solder::cpu::HWY_NAMESPACE {

/// Beyond this, further rows find their part of b in the cache.
inline constexpr int kRowsAtOnce = 3;
inline constexpr int64_t kLineBytes = 64;

/// A whole panel, or else the `count` columns of one vector. The depth is cut into stretches that
/// are read side by side, since one stream does not keep the memory busy.
template <int kRows, bool kWhole, class Stored>
HWY_NOINLINE void few_rows_by_panel(const FewRows& p, const float* a, const Stored* b, float* c,
                                    size_t count) {
  constexpr int kVectors = kWhole ? kTileVectors : 1;
  constexpr int kStreams = kRows == 1 ? 4 : 2;
  constexpr int64_t kAhead = 1024 / (kPanelWidth * sizeof(Stored));
  const int64_t a_stride = p.a_stride, b_stride = p.b_stride, stretch = p.depth / kStreams;
  V sums[kStreams][kRows][kVectors];
  HWY_UNROLL(24)
  for (int i = 0; i < kStreams * kRows * kVectors; ++i)
    sums[i / kVectors / kRows][i / kVectors % kRows][i % kVectors] = splat(0);
  const auto take = [&](auto& into, int64_t k) HWY_ATTR {
    const Stored* row = b + k * b_stride;
    HWY_UNROLL(4)
    for (int j = 0; j < kVectors; ++j) {
      if (j * kLanes * sizeof(Stored) % kLineBytes == 0)
        hwy::Prefetch(row + kAhead * b_stride + j * kLanes);
      const V weights = Place<kWhole>{j * kLanes, count}.load(row);
      HWY_UNROLL(3)
      for (int i = 0; i < kRows; ++i)
        into[i][j] = hn::MulAdd(hn::Set(kFloats, a[i * a_stride + k]), weights, into[i][j]);
    }
  };
  for (int64_t k = 0; k < stretch; ++k) {
    HWY_UNROLL(4)
    for (int stream = 0; stream < kStreams; ++stream) take(sums[stream], stream * stretch + k);
  }
  for (int64_t k = kStreams * stretch; k < p.depth; ++k) take(sums[0], k);
  HWY_UNROLL(12)
  for (int at = 0; at < kRows * kVectors; ++at) {
    const int i = at / kVectors, j = at % kVectors;
    V sum = sums[0][i][j];
    HWY_UNROLL(3)
    for (int stream = 1; stream < kStreams; ++stream) sum += sums[stream][i][j];
    Place<kWhole>{j * kLanes, count}.store(sum, c + i * p.c_stride);
  }
}

inline constexpr int kDotsAtOnce = 4;

/// Up to `kDotsAtOnce` columns of a transposed b.
template <int kRows, class Stored>
HWY_NOINLINE void few_rows_by_dots(const FewRows& p, const float* a, const Stored* b, float* c,
                                   int64_t count) {
  V sums[kRows][kDotsAtOnce];
  HWY_UNROLL(12)
  for (int i = 0; i < kRows * kDotsAtOnce; ++i) sums[i / kDotsAtOnce][i % kDotsAtOnce] = splat(0);
  for_vectors(p.depth, [&](auto at) HWY_ATTR {
    HWY_UNROLL(4)
    for (int j = 0; j < kDotsAtOnce; ++j) {
      const Stored* column = b + std::min<int64_t>(j, count - 1) * p.b_stride;
      hwy::Prefetch(column + kDotsAtOnce * p.b_stride + at.index);
      const V weights = at.load(column);
      HWY_UNROLL(3)
      for (int i = 0; i < kRows; ++i)
        sums[i][j] = hn::MulAdd(at.load(a + i * p.a_stride), weights, sums[i][j]);
    }
  });
  HWY_UNROLL(12)
  for (int at = 0; at < kRows * kDotsAtOnce; ++at) {
    const int i = at / kDotsAtOnce, j = at % kDotsAtOnce;
    if (j < count) c[i * p.c_stride + j] = hn::ReduceSum(kFloats, sums[i][j]);
  }
}

/// From that row on, for those columns.
template <class Stored, int kRows = kRowsAtOnce>
void few_rows_from(const FewRows& p, int64_t row, int64_t column, int64_t count) {
  if constexpr (kRows > 1) {
    if (p.rows - row < kRows) return few_rows_from<Stored, kRows - 1>(p, row, column, count);
  }
  const float* a = p.a + row * p.a_stride;
  const auto* b = static_cast<const Stored*>(p.b);
  float* c = p.c + row * p.c_stride + column;
  if (p.is_transposed) return few_rows_by_dots<kRows>(p, a, b + column * p.b_stride, c, count);
  b += column / kPanelWidth * p.panel_stride;
  if (count == kPanelWidth) return few_rows_by_panel<kRows, true>(p, a, b, c, kLanes);
  for (int64_t j = 0; j < count; j += kLanes)
    few_rows_by_panel<kRows, false>(p, a, b + j, c + j, std::min(kLanes, count - j));
}

inline void multiply_few(const FewRows& p) {
  auto* from = few_rows_from<float>;
  if (is_half(p.dtype))
    from = p.dtype == DType::float16 ? few_rows_from<Float16> : few_rows_from<Bfloat16>;
  const int64_t width = p.is_transposed ? kDotsAtOnce : kPanelWidth;
  for (int64_t column = 0; column < p.columns; column += width) {
    for (int64_t row = 0; row < p.rows; row += kRowsAtOnce)
      from(p, row, column, std::min(width, p.columns - column));
  }
}

}  // namespace solder::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
