// What happens to a tile of scores between the products: masks, softmax and dropout.
#pragma once

#include <numbers>

#include "tile.cuh"

namespace solder::cuda {

inline constexpr float kToBase2 = std::numbers::log2e_v<float>;

/// A tile of the scores of one head, by its first query and key.
struct Spot {
  int item, head, query, key;
};

__device__ __forceinline__ Cover cover_at(const TiledAttention& a, Spot at) {
  Cover cover = a.masks.exist() ? Cover::mixed : Cover::clear;
  if (a.covers.x)
    cover = static_cast<const Cover*>(
        a.covers.x.data)[a.covers.at(at.item, at.head, at.query / kSide, at.key / kSide)];
  return cover == Cover::clear && at.key + kSide > a.keys ? Cover::mixed : cover;
}

/// Counts the queries of all heads, with each head's padded to whole tiles.
__device__ __forceinline__ int64_t padded_row(const TiledAttention& a, Spot at) {
  return (int64_t{at.item} * a.heads + at.head) * tiles_in(a.queries) * kSide + at.query;
}
__device__ __forceinline__ int64_t row_index(const TiledAttention& a, Spot at) {
  return (int64_t{at.item} * a.heads + at.head) * a.queries + at.query;
}
/// A word of dropout bits for each of the tile's queries.
__device__ __forceinline__ uint64_t* kept_at(const TiledAttention& a, Spot at) {
  return a.kept + at.key / kSide * a.padded_rows() + padded_row(a, at);
}

/// Bit i is about a thread's element i.
struct Flags {
  uint32_t bits = ~0U;

  __device__ __forceinline__ bool operator[](int i) const { return (bits >> i & 1) != 0; }
  template <int kCount = kHeld, class Test>
  static __device__ __forceinline__ Flags of(Test test) {
    uint32_t bits = 0;
    unrolled<kCount>([&](int i) { bits |= test(i) ? 1U << i : 0; });
    return {bits};
  }
};

/// Those that dropout keeps, in a tile whose rows are queries.
__device__ __forceinline__ Flags survivors(const TiledAttention& a, Spot at) {
  if (!a.random) return {};
  const uint64_t words[2] = {kept_at(a, at)[row_of(0)] >> column_of(0),
                             kept_at(a, at)[row_of(2)] >> column_of(0)};
  return Flags::of([&](int i) { return words[half_of(i)] >> columns_across(i) & 1; });
}

/// Applies the masks to a thread's first `kCount` scores, as if they were so many columns further
/// on. Returns a bit for each that still depends on its product.
template <bool kRowsAreKeys, int kCount>
__device__ __forceinline__ uint32_t mask_first(Sums& s, const TiledAttention& a, Spot at,
                                               int columns_on) {
  // All counts from the first element, so that the others are at constant distances.
  const int query = at.query + (kRowsAreKeys ? column_of(0) + columns_on : row_of(0));
  const int key = at.key + (kRowsAreKeys ? row_of(0) : column_of(0) + columns_on);
  const int last_query = a.queries - 1 - query;
  const int last_key = a.keys - 1 - key;
  const auto key_of = [](int i) { return kRowsAreKeys ? rows_down(i) : columns_across(i); };
  const auto query_of = [](int i) { return kRowsAreKeys ? columns_across(i) : rows_down(i); };
  const auto elements = [&]<class T>(const Broadcast& term, T) {
    return [&, first = static_cast<const T*>(term.x.data) +
                       term.at(at.item, at.head, query, key)](int i) {
      return first[std::min(query_of(i), last_query) * term.row +
                   std::min(key_of(i), last_key) * term.column];
    };
  };
  const auto each = [](auto body) { unrolled<kCount>(body); };
  const Masks& masks = a.masks;
  Flags kept = masks.keep.x ? Flags::of<kCount>(elements(masks.keep, uint8_t{})) : Flags{};
  const auto fill = [&] { each([&](int i) { s[i] = kept[i] ? s[i] : masks.fill; }); };

  if (masks.keep.x && !masks.fills_last) fill();
#pragma unroll 1
  for (const Broadcast& bias : masks.biases) {
    if (!bias.x) continue;
    if (bias.x.dtype == DType::float32) {
      each([&, element = elements(bias, float{})](int i) { s[i] += element(i); });
    } else {
      each([&, element = elements(bias, uint16_t{})](int i) {
        s[i] += widen(bias.x.dtype, element(i));
      });
    }
    if (is_half(a.score_type))
      each([&](int i) { s[i] = widen(a.score_type, narrow(a.score_type, s[i])); });
  }
  if (masks.keep.x && masks.fills_last) fill();
  const Flags exists = Flags::of<kCount>([&](int i) { return key_of(i) <= last_key; });
  each([&](int i) { s[i] = exists[i] ? s[i] : -INFINITY; });
  return kept.bits & exists.bits;
}

/// Turns products into scores. Returns those that still depend on their product.
template <bool kRowsAreKeys>
__device__ __forceinline__ Flags to_scores(Sums& s, const TiledAttention& a, Spot at) {
  each_held([&](int i) { s[i] *= a.scale; });
  if (cover_at(a, at) == Cover::clear) return {};
  // A piece at a time, since the loads of all would not fit the registers. Those cannot be indexed,
  // so the pieces take turns at the front.
  constexpr int kPiece = 16;
  uint32_t counts = 0;
#pragma unroll 1
  for (int first = 0; first < kHeld; first += kPiece) {
    counts |= mask_first<kRowsAreKeys, kPiece>(s, a, at, columns_across(first)) << first;
    Sums turned;
    each_held([&](int i) { turned[i] = s[(i + kPiece) % kHeld]; });
    each_held([&](int i) { s[i] = turned[i]; });
  }
  return {counts};
}

/// e^(x - top). It subtracts first, since -3.4e38 times log₂e overflows.
__device__ __forceinline__ float power_below(float top, float x) {
  return ptx::exp2_approx((x - (top == -INFINITY ? 0 : top)) * kToBase2);
}

__device__ __forceinline__ float weight_of(float score, const QueryLine& line) {
  return ptx::exp2_approx(std::fma(score - line.top, kToBase2, -line.log2_sum));
}

/// A row's softmax, once all its keys are in. Where that is NaN, so is `top`.
struct RowTotal {
  float top, log_sum, factor;

  __device__ __forceinline__ RowTotal(const TiledAttention& a, float greatest, float sum)
      : top(sum > 0 ? greatest : NAN),
        log_sum(std::log(sum)),
        factor(sum > 0 ? static_cast<float>(a.dropout.scale) / sum : (a.guards_nan ? 0 : NAN)) {}

  __device__ __forceinline__ float result(float weighted) const {
    return factor == 0 ? 0 : weighted * factor;
  }
  __device__ __forceinline__ void save(const TiledAttention& a, int64_t row) const {
    if (!a.statistics) return;
    a.statistics[2 * row] = top;
    a.statistics[2 * row + 1] = log_sum;
  }
};

}  // namespace solder::cuda
