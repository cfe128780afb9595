// A tile of 64 rows, as a team of four warps holds it in registers and in shared memory.
#pragma once

#include "attention.h"
#include "ptx.cuh"
#include "quad.cuh"

namespace solder::cuda {

inline constexpr int kSide = kCoverTile;
inline constexpr int kTeam = 4 * kWarp;

/// A team's 64x64 floats, in the layout of a tensor core's result. Element i of a thread is in row
/// `row_of(i)` and column `column_of(i)`, so four neighbouring lanes share two rows.
inline constexpr int kHeld = 32;
using Sums = float[kHeld];

__device__ __forceinline__ int lane_in_warp() { return static_cast<int>(threadIdx.x % kWarp); }
__device__ __forceinline__ int first_row_of_warp() {
  return static_cast<int>(threadIdx.x / kWarp * 16);
}
/// The thread's index, in a way that the compiler cannot see through. Or it would keep each address
/// that follows from that in a register, from tile to tile.
__device__ __forceinline__ int thread_anew() {
  uint32_t thread = threadIdx.x;
  ptx::pin(thread);
  return static_cast<int>(thread % kTeam);
}

/// Which of the thread's two rows.
constexpr int half_of(int i) { return i / 2 % 2; }
/// From the thread's first element.
constexpr int rows_down(int i) { return 8 * half_of(i); }
constexpr int columns_across(int i) { return i / 4 * 8 + i % 2; }
__device__ __forceinline__ int row_of(int i) {
  return first_row_of_warp() + lane_in_warp() / 4 + rows_down(i);
}
__device__ __forceinline__ int column_of(int i) {
  return lane_in_warp() % 4 * 2 + columns_across(i);
}

template <class Body>
__device__ __forceinline__ void each_held(Body body) {
  unrolled<kHeld>(body);
}

template <class Combine>
__device__ __forceinline__ float along_row(float x, Combine combine) {
  x = combine(x, __shfl_xor_sync(kWholeWarp, x, 1));
  return combine(x, __shfl_xor_sync(kWholeWarp, x, 2));
}
__device__ __forceinline__ float sum_along_row(float x) {
  return along_row(x, [](float a, float b) { return a + b; });
}

/// The rows of one head from some row on, in device memory.
struct Tile {
  Target x;
  int64_t first, stride;
  int rows, columns;  ///< That there are from here on.

  __device__ __forceinline__ Quad quad(int row, int column) const {
    Quad result{};
    if (row < rows && column < columns)
      at_quad(first + row * stride, column, columns, [&](auto at) { result = at.load(Source(x)); });
    return result;
  }

  /// Stores `value(i)` for each element of one panel, as far as there are rows and columns.
  template <class Value>
  __device__ __forceinline__ void store(int panel, Value value) const {
    unrolled<kHeld / 2>([&](int pair) {
      const int i = 2 * pair;
      const int column = panel * kSide + column_of(i);
      if (!x || row_of(i) >= rows || column >= columns) return;
      const int64_t at = first + row_of(i) * stride + column;
      const bool has_second = column + 1 < columns;
      if (has_second && at % 2 == 0 && is_half(x.dtype)) {
        static_cast<uint32_t*>(x.data)[at / 2] = narrow(x.dtype, value(i), value(i + 1));
        return;
      }
      put(x, at, value(i));
      if (has_second) put(x, at + 1, value(i + 1));
    });
  }
};

/// In shared memory, a panel starts on a 1024-byte boundary. The 16-byte chunks of each row are
/// permuted, so that eight rows of one column are in different banks.
template <int kRowBytes>
__device__ __forceinline__ uint32_t chunk_at(uint32_t panel, int row, int chunk) {
  return panel + row * kRowBytes + (chunk ^ row % 8) * 16;
}

/// What `mma.sync` and `wgmma` share: 16-bit panels, which arrive while the team works.
template <DType kType>
struct HalfPanels {
  static constexpr int kPanelBytes = kSide * kSide * 2;
  /// Sums in 16 bits, as a left operand: word i holds elements 2i and 2i + 1.
  using Packed = uint32_t[kHeld / 2];

  /// Columns and rows that the tile lacks are zeros.
  static __device__ __forceinline__ void fetch(uint32_t panel, const Tile& from, int index) {
    const int thread = thread_anew();
    const int chunk = thread % 8;
    const int column = index * kSide + 8 * chunk;
    const auto* first = static_cast<const uint16_t*>(from.x.data) + from.first;
    unrolled<4>([&](int pass) {
      const int row = thread / 8 + 16 * pass;
      const bool exists = row < from.rows && column < from.columns;
      ptx::copy_async(chunk_at<128>(panel, row, chunk),
                      exists ? first + row * from.stride + column : first, exists);
    });
  }
  /// A left operand, for as long as a block works.
  static __device__ __forceinline__ void hold(uint32_t panels, const Tile& from) {
#pragma unroll 1
    for (int p = 0; p < tiles_in(from.columns); ++p) fetch(panels + p * kPanelBytes, from, p);
  }
  static __device__ __forceinline__ void pack(Packed& to, const Sums& x) {
    unrolled<kHeld / 2>([&](int i) {
      const int first = 2 * i;
      to[i] = narrow(kType, x[first], x[first + 1]);
    });
  }
};

}  // namespace solder::cuda
