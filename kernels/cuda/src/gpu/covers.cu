// Sorts the tiles of an attention's masks into hidden, clear and mixed, whatever their pattern.
#include "attention.h"
#include "reals.cuh"

namespace solder::cuda {
namespace {

/// What the masks make of a score of 0.
struct MaskLevel {
  float level = 0;
  bool is_untouched = true;

  __device__ __forceinline__ MaskLevel(const FindCovers& a, int64_t matrix, int64_t row,
                                       int64_t column) {
    const Division at = divide(matrix, a.heads);
    const auto place = [&](const Broadcast& term) {
      return term.at(at.quotient, at.remainder, row, column);
    };
    const Masks& m = a.masks;
    if (m.keep.x && static_cast<const uint8_t*>(m.keep.x.data)[place(m.keep)] == 0) {
      level = m.fill;
      is_untouched = false;
      if (m.fills_last) return;
    }
    for (const Broadcast& bias : m.biases) {
      const float term = bias.x ? get(bias.x, place(bias)) : 0;
      level += term;
      is_untouched = is_untouched && term == 0;
    }
  }
};

constexpr int64_t mask_rows(const FindCovers& a) { return int64_t{a.batch} * a.heads * a.rows; }
constexpr int64_t mask_tiles(const FindCovers& a) {
  return int64_t{a.batch} * a.heads * tiles_in(a.rows) * tiles_in(a.columns);
}

/// A warp takes a row.
__global__ void find_row_tops(const __grid_constant__ FindCovers a) {
  for_items(mask_rows(a) * kWarp, [&](int64_t thread) {
    const Division row = divide(thread / kWarp, a.rows);
    float top = -INFINITY;
    for (int64_t column = thread % kWarp; column < a.columns; column += kWarp)
      top = std::fmax(top, MaskLevel(a, row.quotient, row.remainder, column).level);
    unrolled<5>([&](int k) { top = std::fmax(top, __shfl_xor_sync(kWholeWarp, top, 1 << k)); });
    if (thread % kWarp == 0) a.tops[thread / kWarp] = top;
  });
}

/// A warp takes a tile.
__global__ void find_covers(const __grid_constant__ FindCovers a) {
  for_items(mask_tiles(a) * kWarp, [&](int64_t thread) {
    const Division across = divide(thread / kWarp, tiles_in(a.columns));
    const Division down = divide(across.quotient, tiles_in(a.rows));
    const int64_t top = down.remainder * kCoverTile;
    const int64_t left = across.remainder * kCoverTile;
    bool is_seen = false;
    bool is_touched = false;
    for (int64_t row = top; row < std::min<int64_t>(top + kCoverTile, a.rows); ++row) {
      const float threshold = a.tops[down.quotient * a.rows + row] - kHidingGap;
      for (int64_t column = left + thread % kWarp;
           column < std::min<int64_t>(left + kCoverTile, a.columns); column += kWarp) {
        const MaskLevel x(a, down.quotient, row, column);
        is_seen |= !(x.level < threshold);
        is_touched |= !x.is_untouched;
      }
    }
    const Cover seen = __ballot_sync(kWholeWarp, is_touched) != 0 ? Cover::mixed : Cover::clear;
    const Cover cover = __ballot_sync(kWholeWarp, is_seen) != 0 ? seen : Cover::hidden;
    if (thread % kWarp == 0) a.covers[thread / kWarp] = cover;
  });
}

}  // namespace

void launch(Stream stream, const FindCovers& args) {
  start_items(stream, find_row_tops, mask_rows(args) * kWarp, args);
  start_items(stream, find_covers, mask_tiles(args) * kWarp, args);
}

}  // namespace solder::cuda
