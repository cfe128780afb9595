// Windows, filters and the sums of channels. Included once for each instruction set.
#if defined(SOLDER_VECTOR_IMAGES_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef SOLDER_VECTOR_IMAGES_INL
#undef SOLDER_VECTOR_IMAGES_INL
#else
#define SOLDER_VECTOR_IMAGES_INL
#endif

#include "vector_gemm-inl.h"

HWY_BEFORE_NAMESPACE();
namespace solder::cpu::HWY_NAMESPACE {

/// The tile of a patch that starts at `column`. Its last vector has `last` lanes.
template <int kRows, int kVectors, bool kIsDepthwise, bool kIsWhole>
HWY_NOINLINE HWY_FLATTEN void convolve_tile(const Patch& patch, int64_t row, int64_t column,
                                            size_t last) {
  const auto load = [&](const float* from, int j) HWY_ATTR {
    return kIsWhole || j + 1 < kVectors ? hn::LoadU(kFloats, from + j * kLanes)
                                        : hn::LoadN(kFloats, from + j * kLanes, last);
  };
  const int64_t first = row * patch.y_stride + column;
  V sums[kRows][kVectors];
  each<kVectors>([&](int j) HWY_ATTR {
    const V start = patch.bias ? load(patch.bias + column, j) : splat(0);
    each<kRows>([&](int i) HWY_ATTR { sums[i][j] = start; });
  });
  for (const float* matrix : {static_cast<const float*>(patch.y), patch.residual}) {
    for (int i = 0; matrix && i < kRows; ++i)
      each<kVectors>(
          [&](int j) { hwy::Prefetch(matrix + first + i * patch.y_stride + j * kLanes); });
  }
  const int64_t panel = column / kPanelWidth;
  const float* w = patch.w + (kIsDepthwise ? column : panel * patch.panel_stride);
  const int64_t steps_before = panel * std::ssize(patch.runs) * patch.depth;
  const auto [w_step, x_step] = std::pair(patch.next_w_step, patch.next_x_step);
  [[maybe_unused]] const char* next_w = patch.next_w + steps_before * w_step;
  [[maybe_unused]] const char* next_x = patch.next_x + steps_before * x_step;
  for (const int64_t run : patch.runs) {
    const float* const* x = patch.x + row;
    V factors[kVectors];
    if constexpr (kIsDepthwise) {
      each<kVectors>([&](int j) HWY_ATTR { factors[j] = load(w, j); });
      each<kRows>([&](int i) HWY_ATTR {
        each<kVectors>([&](int j) HWY_ATTR {
          sums[i][j] = hn::MulAdd(load(x[i] + run + column, j), factors[j], sums[i][j]);
        });
      });
      w += patch.y_stride;
      continue;
    }
    HWY_UNROLL(1)
    for (int64_t k = run, end = run + patch.depth; k < end; ++k, w += kPanelWidth) {
      // A narrower tile has no loads to spare.
      if constexpr (kVectors == kTileVectors) {
        prefetch_to_l2(std::exchange(next_w, next_w + w_step));
        prefetch_to_l2(std::exchange(next_x, next_x + x_step));
      }
      each<kVectors>([&](int j) HWY_ATTR { factors[j] = hn::LoadU(kFloats, w + j * kLanes); });
      each<kRows>([&](int i) HWY_ATTR {
        const V value = hn::Set(kFloats, x[i][k]);
        each<kVectors>([&](int j)
                           HWY_ATTR { sums[i][j] = hn::MulAdd(value, factors[j], sums[i][j]); });
      });
    }
  }
  each<kRows>([&](int i) HWY_ATTR {
    if (row + i >= patch.rows) return;
    const int64_t at = first + i * patch.y_stride;
    const V least = hn::Set(kFloats, patch.least);
    const V most = hn::Set(kFloats, patch.most);
    float* const y = patch.y + at;
    const float* const residual = patch.residual;
    const bool accumulates = patch.accumulates;
    each<kVectors>([&](int j) HWY_ATTR {
      V v = accumulates ? sums[i][j] + load(y, j) : sums[i][j];
      if (residual) v += load(residual + at, j);
      v = hn::IfThenElse(v < least, least, v);
      v = hn::IfThenElse(v > most, most, v);
      if (kIsWhole || j + 1 < kVectors) return hn::StoreU(v, kFloats, y + j * kLanes);
      hn::StoreN(v, kFloats, y + j * kLanes, last);
    });
  });
}

template <int kVectors, bool kIsWhole>
void convolve_rows(const Patch& patch, int64_t column, size_t last) {
  constexpr int64_t kFewRows = 2;
  if (patch.depth == 0)
    return convolve_tile<kStripRows, kVectors, true, kIsWhole>(patch, 0, column, last);
  if (!kIsWhole || kVectors < kTileVectors || patch.rows > 2 * kFewRows)
    return convolve_tile<kStripRows, kVectors, false, kIsWhole>(patch, 0, column, last);
  for (int64_t row = 0; row < patch.rows; row += kFewRows)
    convolve_tile<kFewRows, kTileVectors, false, true>(patch, row, column, last);
}

template <int kVectors = kTileVectors>
void convolve_panel(const Patch& patch, int64_t column, int64_t columns) {
  const int64_t last = columns - (kVectors - 1) * kLanes;
  if constexpr (kVectors > 1) {
    if (last <= 0) return convolve_panel<kVectors - 1>(patch, column, columns);
  }
  if (last == kLanes) return convolve_rows<kVectors, true>(patch, column, last);
  convolve_rows<kVectors, false>(patch, column, last);
}

inline void convolve(const Patch& patch) {
  for (int64_t column = 0; column < patch.columns; column += kPanelWidth)
    convolve_panel(patch, column, std::min(kPanelWidth, patch.columns - column));
}

HWY_FLATTEN inline void stencil(const Stencil& s, const float* x, int64_t count, float* y) {
  constexpr int kAtOnce = 4;
  static_assert(kAtOnce * kLanes <= kStencilOverrun);
  const auto slide = [&](auto take) HWY_ATTR {
    for (int64_t done = 0; done < count; done += kAtOnce * kLanes) {
      V totals[kAtOnce];
      HWY_UNROLL(4)
      for (int i = 0; i < kAtOnce; ++i) totals[i] = splat(s.first);
      for (int64_t t = 0; t < s.taps; ++t) {
        HWY_UNROLL(4)
        for (int i = 0; i < kAtOnce; ++i)
          totals[i] = take(t, hn::LoadU(kFloats, x + s.offsets[t] + done + i * kLanes), totals[i]);
      }
      HWY_UNROLL(4)
      for (int i = 0; i < kAtOnce; ++i) {
        const int64_t at = done + i * kLanes;
        if (at + kLanes <= count) {
          hn::StoreU(totals[i], kFloats, y + at);
        } else if (at < count) {
          hn::StoreN(totals[i], kFloats, y + at, count - at);
        }
      }
    }
  };
  if (!s.weights) return slide([](int64_t, V v, V most) HWY_ATTR { return greater_of(v, most); });
  slide([&](int64_t t, V v, V total)
            HWY_ATTR { return hn::MulAdd(v, hn::Set(kFloats, s.weights[t]), total); });
}

HWY_FLATTEN inline void pick(const float* x, int64_t step, int64_t count, float* y) {
  if (step == 1) return for_vectors(count, [&](auto at) HWY_ATTR { at.store(at.load(x), y); });
  int64_t i = 0;
  for (V even, odd; step == 2 && i + kLanes < count; i += kLanes) {
    hn::LoadInterleaved2(kFloats, x + 2 * i, even, odd);
    hn::StoreU(even, kFloats, y + i);
  }
  for (; i < count; ++i) y[i] = x[i * step];
}

HWY_FLATTEN inline void filter(const Line& line, const float* x, float* y) {
  const auto [starts, offsets, weights, places, inner] = line;
  for (int64_t place = 0; place < places; ++place, y += inner) {
    const int64_t first = starts[place];
    const int64_t end = starts[place + 1];
    if (!weights) {
      for_vectors(inner, [=](auto at) HWY_ATTR {
        V top = splat(-HUGE_VAL);
        for (int64_t t = first; t < end; ++t) top = greater_of(top, at.load(x + offsets[t]));
        at.store(top, y);
      });
    } else if (inner == 1) {
      float total = 0;
      for (int64_t t = first; t < end; ++t) total += weights[t] * x[offsets[t]];
      *y = total;
    } else {
      for_vectors(inner, [=](auto at) HWY_ATTR {
        V total = splat(0);
        for (int64_t t = first; t < end; ++t)
          total = hn::MulAdd(hn::Set(kFloats, weights[t]), at.load(x + offsets[t]), total);
        at.store(total, y);
      });
    }
  }
}

/// Sums `term(element)` down one vector's columns.
template <class At, class Term>
HWY_INLINE V column_total(const Rows& rows, At at, Term term) {
  V even = splat(0);
  V odd = splat(0);
  int64_t row = 0;
  for (; row + 1 < rows.count; row += 2) {
    even += term(at.load(rows.x + row * rows.columns));
    odd += term(at.load(rows.x + (row + 1) * rows.columns));
  }
  return (row < rows.count ? even + term(at.load(rows.x + row * rows.columns)) : even) + odd;
}

HWY_FLATTEN inline void add_rows(const Rows& rows, float* totals) {
  for_vectors(rows.columns, [=](auto at) HWY_ATTR {
    at.store(at.load(totals) + column_total(rows, at, [](V x) HWY_ATTR { return x; }), totals);
  });
}

// Distances are taken from the first row, so a mean that dwarfs the spread costs no digits.
HWY_FLATTEN inline void merge_moments(const Rows& rows, int64_t seen, float* means,
                                      float* squares) {
  const auto count = static_cast<double>(rows.count);
  const V each_row = splat(1 / count);
  const V share = splat(count / (count + static_cast<double>(seen)));
  const V earlier = splat(static_cast<double>(seen));
  for_vectors(rows.columns, [&](auto at) HWY_ATTR {
    const V guess = at.load(rows.x);
    const V correction = column_total(rows, at, [&](V x) HWY_ATTR { return x - guess; }) * each_row;
    const V own = column_total(rows, at, [&](V x) HWY_ATTR {
      const V distance = x - guess - correction;
      return distance * distance;
    });
    const V step = guess - at.load(means) + correction;
    at.store(at.load(squares) + hn::MulAdd(step * share * earlier, step, own), squares);
    at.store(hn::MulAdd(step, share, at.load(means)), means);
  });
}

}  // namespace solder::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
