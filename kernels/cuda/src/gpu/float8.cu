// What an FP8 product needs besides its codes, which generated kernels make.
#include "grid.cuh"

namespace solder::cuda {
namespace {

constexpr int kTile = 64;
constexpr int kWordsInTile = kTile / 4;
static_assert(kWordsInTile * kWordsInTile == kThreads);

/// Four codes of a row, the first in the low bits. Beyond the matrix they are 0.
__device__ __forceinline__ uint32_t word_at(const PadCodes& a, int64_t row, int64_t column) {
  if (row >= a.rows || column >= a.columns) return 0;
  const uint8_t* x = a.x + row * a.columns + column;
  if (a.columns % 4 == 0) return *reinterpret_cast<const uint32_t*>(x);
  uint32_t word = 0;
  unrolled<4>([&](int i) { word |= column + i < a.columns ? uint32_t{x[i]} << 8 * i : 0; });
  return word;
}

/// A block takes a square tile, and a thread a square of four by four codes.
__global__ void pad_codes(const __grid_constant__ PadCodes a) {
  __shared__ uint32_t tile[kTile][kWordsInTile + 1];
  const int64_t rows = PadCodes::padded(a.rows);
  const int64_t columns = PadCodes::padded(a.columns);
  const int64_t tiles_across = ceil_div(columns, kTile);
  const int64_t down = 4 * int64_t{threadIdx.x / kWordsInTile};
  const int64_t across = 4 * int64_t{threadIdx.x % kWordsInTile};
  const auto store = [&](int64_t offset, uint32_t word) {
    *reinterpret_cast<uint32_t*>(a.y + offset) = word;
  };
  for (int64_t item = blockIdx.x; item < ceil_div(rows, kTile) * tiles_across; item += gridDim.x) {
    const Division at = divide(item, tiles_across);
    const int64_t top = at.quotient * kTile;
    const int64_t left = at.remainder * kTile;
    uint32_t words[4];
    unrolled<4>([&](int k) { words[k] = word_at(a, top + down + k, left + across); });
    if (!a.transposes) {
      if (top + down < rows && left + across < columns)
        unrolled<4>([&](int k) { store((top + down + k) * columns + left + across, words[k]); });
      continue;
    }
    unrolled<4>([&](int i) {
      uint32_t column = 0;
      unrolled<4>([&](int k) { column |= (words[k] >> 8 * i & 0xff) << 8 * k; });
      tile[across + i][down / 4] = column;
    });
    __syncthreads();
    if (left + down < columns && top + across < rows) {
      unrolled<4>([&](int k) {
        store((left + down + k) * rows + top + across, tile[down + k][across / 4]);
      });
    }
    __syncthreads();
  }
}

__global__ void rescale(const __grid_constant__ Rescale a) {
  *a.inverse = a.rule.inverse(a.state, *a.amax);
  a.rule.update(a.state, *a.amax, a.next_state);
}

}  // namespace

void launch(Stream stream, const PadCodes& args) {
  start(stream, pad_codes, ceil_div(args.rows, kTile) * ceil_div(args.columns, kTile), kThreads,
        args);
}

void launch(Stream stream, const Rescale& args) { start(stream, rescale, 1, 1, args); }

}  // namespace solder::cuda
