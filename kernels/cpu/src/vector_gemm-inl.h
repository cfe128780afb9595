// The matrix product's inner loops. Included once for each instruction set.
#if defined(SOLDER_VECTOR_GEMM_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef SOLDER_VECTOR_GEMM_INL
#undef SOLDER_VECTOR_GEMM_INL
#else
#define SOLDER_VECTOR_GEMM_INL
#endif

#include <hwy/cache_control.h>

#include <cstring>

#include "vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace solder::cpu::HWY_NAMESPACE {

// A tile's sums take three quarters of the vector registers.
inline constexpr int kTileVectors = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3 ? 2 : 4;
inline constexpr int64_t kPanelWidth = kTileVectors * kLanes;

/// to[j][i] = from[i][j] for a square of `kLanes`, by rounds of perfect shuffles.
template <class Stored>
HWY_INLINE void transpose_square(const Stored* from, int64_t from_stride, float* to,
                                 int64_t to_stride) {
  V rows[kLanes];
  HWY_UNROLL(16)
  for (int i = 0; i < kLanes; ++i) rows[i] = Place<true>{i * from_stride}.load(from);
#if HWY_TARGET != HWY_SCALAR
  constexpr auto kRounds = static_cast<int>(hwy::CeilLog2(kLanes));
  HWY_UNROLL(4)
  for (int round = 0; round < kRounds; ++round) {
    V next[kLanes];
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = hn::InterleaveWholeLower(kFloats, rows[i], rows[i + kLanes / 2]);
      next[2 * i + 1] = hn::InterleaveWholeUpper(kFloats, rows[i], rows[i + kLanes / 2]);
    }
    HWY_UNROLL(16)
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
#endif
  HWY_UNROLL(16)
  for (int i = 0; i < kLanes; ++i) hn::StoreU(rows[i], kFloats, to + i * to_stride);
}

inline void transpose(const float* from, int64_t from_stride, int64_t rows, int64_t columns,
                      float* to, int64_t to_stride) {
  constexpr int64_t kBand = 16;  // Whole cache lines on both sides.
  const int64_t whole_rows = rows / kLanes * kLanes;
  const int64_t whole_columns = columns / kLanes * kLanes;
  for (int64_t band = 0; band < whole_rows; band += kBand) {
    for (int64_t j = 0; j < whole_columns; j += kLanes) {
      for (int64_t i = band; i < std::min(band + kBand, whole_rows); i += kLanes)
        transpose_square(from + i * from_stride + j, from_stride, to + j * to_stride + i,
                         to_stride);
    }
  }
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = i < whole_rows ? whole_columns : 0; j < columns; ++j)
      to[j * to_stride + i] = from[i * from_stride + j];
  }
}

template <class Stored>
void pack_panels(const Stored* b, int64_t stride, bool transposed, int64_t depth, int64_t columns,
                 float* packed) {
  const auto place = [&](int64_t k, int64_t column) HWY_ATTR {
    return packed + (column / kPanelWidth * depth + k) * kPanelWidth + column % kPanelWidth;
  };
  if (!transposed) {
    constexpr int64_t kAhead = 8;
    for (int64_t k = 0; k < depth; ++k) {
      const Stored* ahead = b + std::min(k + kAhead, depth - 1) * stride;
      for_vectors(columns, [&](auto at) HWY_ATTR {
        hwy::Prefetch(ahead + at.index);
        hn::StoreU(at.load(b + k * stride), kFloats, place(k, at.index));
      });
    }
    return;
  }
  for (int64_t j = 0; j < columns; j += kLanes) {
    int64_t k = 0;
    for (; j + kLanes <= columns && k + kLanes <= depth; k += kLanes) {
      transpose_square(b + j * stride + k, stride, place(k, j), kPanelWidth);
    }
    for (; k < depth; ++k) {
      float* row = place(k, j);
      for (int64_t i = 0; i < kLanes; ++i)
        row[i] = j + i < columns ? hn::GetLane(Place<false>{(j + i) * stride + k, 1}.load(b)) : 0;
    }
  }
}

inline void pack_half_panels(DType dtype, const uint16_t* b, int64_t stride, bool transposed,
                             int64_t depth, int64_t columns, float* packed) {
  if (dtype == DType::float16)
    return pack_panels(reinterpret_cast<const Float16*>(b), stride, transposed, depth, columns,
                       packed);
  pack_panels(reinterpret_cast<const Bfloat16*>(b), stride, transposed, depth, columns, packed);
}

inline void pack_strips(const float* a, int64_t stride, int64_t depth, int64_t rows, float* packed,
                        int64_t strip_stride) {
  for (int64_t first = 0; first < rows; first += kStripRows, packed += strip_stride) {
    const int64_t count = std::min(kStripRows, rows - first);
    int64_t k = 0;
    // Eight floats go in one move. The two too many are overwritten by the next.
    for (; first + 8 <= rows && k + 1 < depth; ++k)
      std::memcpy(packed + k * kStripRows, a + k * stride + first, 8 * sizeof(float));
    for (; k < depth; ++k) {
      if (count == kStripRows) {
        std::memcpy(packed + k * kStripRows, a + k * stride + first, kStripRows * sizeof(float));
      } else {
        std::copy_n(a + k * stride + first, count, packed + k * kStripRows);
      }
    }
  }
}

HWY_INLINE void prefetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }

/// The tile of a strip that starts at `column`. Its last vector has `last` lanes.
/// `kStep` is the strip's depth stride, or 0 for any.
template <int kRows, int kVectors, int64_t kStep>
HWY_NOINLINE void multiply_tile(const Strip& strip, int64_t column, size_t last) {
  constexpr int64_t kLine = 16;  // Floats in a cache line.
  const int64_t c_stride = strip.c_row_stride;
  const auto prefetch_tile = [&](const float* matrix) HWY_ATTR {
    for (int i = 0; matrix && i < kRows; ++i) {
      for (int64_t j = 0; j < kVectors * kLanes; j += kLine)
        hwy::Prefetch(matrix + i * c_stride + column + j);
    }
  };
  prefetch_tile(strip.c);

  V start[kVectors];
  HWY_UNROLL(4)
  for (int j = 0; j < kVectors; ++j) {
    const bool has_bias = strip.bias && !strip.accumulate;
    start[j] = has_bias ? hn::LoadN(kFloats, strip.bias + column + j * kLanes,
                                    j + 1 < kVectors ? kLanes : last)
                        : hn::Zero(kFloats);
  }
  V sums[kRows][kVectors];
  // Two pointers and a stride reach all rows. With a pointer for each, the sums would spill.
  constexpr int kHalf = 3;
  const int64_t a_stride = kStep == kStripRows ? 1 : strip.a_row_stride;
  const float* a[] = {strip.a, strip.a + (kRows > kHalf ? kHalf * a_stride : 0)};
  HWY_UNROLL(6)
  for (int i = 0; i < kRows; ++i) {
    HWY_UNROLL(4)
    for (int j = 0; j < kVectors; ++j) sums[i][j] = start[j];
  }
  const float* b = strip.b + column * strip.b_depth;
  const int64_t step = kStep != 0 ? kStep : strip.a_depth_stride;
  const auto take = [&]() HWY_ATTR {
    V row[kVectors];
    HWY_UNROLL(4)
    for (int j = 0; j < kVectors; ++j) row[j] = hn::LoadU(kFloats, b + j * kLanes);
    HWY_UNROLL(6)
    for (int i = 0; i < kRows; ++i) {
      const V factor = hn::Set(kFloats, a[i / kHalf][i % kHalf * a_stride]);
      HWY_UNROLL(4)
      for (int j = 0; j < kVectors; ++j) sums[i][j] = hn::MulAdd(factor, row[j], sums[i][j]);
    }
    b += kPanelWidth;
    a[0] += step;
    a[1] += step;
  };
  const int64_t end = strip.depth * step;
  int64_t k = 0;
  if constexpr (kStep != 0) {
    // The hardware does not see the next strip coming, so each tile fetches two of its rows.
    const int64_t tile = column / kPanelWidth;
    const float* next = strip.next_a + tile * 2 % kStripRows * strip.a_row_stride;
    const float* after_next = next + strip.a_row_stride;
    const int64_t b_step = strip.next_b_step;
    const char* next_b = strip.next_b + (b_step == 0 ? 0 : column * strip.b_depth * sizeof(float));
    while (k + kLine * kStep <= end) {
      prefetch_to_l2(next + k);
      prefetch_to_l2(kStep == 1 ? after_next + k : next + k + kLine * kStep / 2);
      for (int i = 0; b_step != 0 && i < kLine / 4; ++i, next_b += b_step) prefetch_to_l2(next_b);
      // Unrolled, GCC would interleave the steps and spill the sums.
      HWY_UNROLL(1)
      for (const int64_t stop = k + kLine * kStep; k < stop; k += kStep) take();
    }
  }
  for (; k < end; k += step) take();

  const bool accumulate = strip.accumulate;
  float* c = strip.c + column;
  HWY_UNROLL(6)
  for (int i = 0; i < kRows; ++i) {
    HWY_UNROLL(4)
    for (int j = 0; j < kVectors; ++j) {
      float* to = c + i * c_stride + j * kLanes;
      if (j + 1 < kVectors || last == kLanes) {
        hn::StoreU(accumulate ? sums[i][j] + hn::LoadU(kFloats, to) : sums[i][j], kFloats, to);
      } else {
        hn::StoreN(accumulate ? sums[i][j] + hn::LoadN(kFloats, to, last) : sums[i][j], kFloats, to,
                   last);
      }
    }
  }
  for (const float* matrix : strip.needed) prefetch_tile(matrix);
}

template <int kRows = kStripRows, int kVectors = kTileVectors>
void multiply_panel(const Strip& strip, int64_t column, int64_t columns) {
  if constexpr (kRows > 1) {
    if (strip.rows < kRows) return multiply_panel<kRows - 1, kVectors>(strip, column, columns);
  }
  const int64_t last = columns - (kVectors - 1) * kLanes;
  if constexpr (kVectors > 1) {
    if (last <= 0) return multiply_panel<kRows, kVectors - 1>(strip, column, columns);
  }
  if constexpr (kVectors == kTileVectors) {
    if (strip.a_depth_stride == 1) return multiply_tile<kRows, kVectors, 1>(strip, column, last);
  }
  if constexpr (kVectors == kTileVectors && kRows == kStripRows) {
    if (strip.a_depth_stride == kStripRows && strip.a_row_stride == 1)
      return multiply_tile<kRows, kVectors, kStripRows>(strip, column, last);
  }
  multiply_tile<kRows, kVectors, 0>(strip, column, last);
}

inline void multiply(const Strip& strip) {
  for (int64_t column = 0; column < strip.columns; column += kPanelWidth) {
    multiply_panel(strip, column, std::min(kPanelWidth, strip.columns - column));
  }
}

inline double burn(int64_t rounds) {
  constexpr int kChains = kStripRows * kTileVectors;
  volatile float opaque = 0.5;
  const V factor = splat(opaque);
  V chains[kChains];
  HWY_UNROLL(24)
  for (int i = 0; i < kChains; ++i) chains[i] = splat(opaque + static_cast<float>(i));
  for (int64_t round = 0; round < rounds; ++round) {
    HWY_UNROLL(24)
    for (int i = 0; i < kChains; ++i) chains[i] = hn::MulAdd(chains[i], factor, factor);
  }
  HWY_UNROLL(24)
  for (int i = 0; i < kChains; ++i) opaque = hn::GetLane(chains[i]);
  return 2.0 * kChains * kLanes * static_cast<double>(rounds);
}

}  // namespace solder::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
