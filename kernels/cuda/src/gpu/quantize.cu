// Rounding to float8. One pass casts, transposes and finds the amax, since the scale comes from
// earlier steps. Only with no history must another pass find the amax first.
#include <cuda_fp8.h>

#include "quad.cuh"

namespace solder::cuda {
namespace {

constexpr int kTile = 32;
constexpr int kQuadsInTile = kTile / 4;
static_assert(kTile * kQuadsInTile == kThreads);

struct alignas(4) Codes {
  uint8_t lane[4];
};

/// As integers, magnitudes keep their order, and NaN comes last. So the maximum does not depend on
/// the order in which blocks arrive.
struct Amax {
  unsigned bits[1] = {};

  __device__ __forceinline__ void add(Quad x) {
    for (const float lane : x.lane)
      bits[0] = std::max(bits[0], std::bit_cast<unsigned>(lane) & 0x7fffffffU);
  }
  __device__ __forceinline__ void hand_in(unsigned* total) {
    combine_in_block(bits, [](unsigned a, unsigned b) { return std::max(a, b); });
    if (threadIdx.x == 0) atomicMax(total, bits[0]);
  }
};

__global__ void measure(const __grid_constant__ Quantize a) {
  if (!ScaleRule::is_empty(a.state)) return;
  Amax amax;
  for_quads(a.rows * a.columns, [&](auto at) { amax.add(at.load(a.x)); });
  amax.hand_in(&a.amax[0]);
}

/// A block takes a square tile, and a thread four neighbours in each result.
__global__ void quantize(const __grid_constant__ Quantize a) {
  __shared__ uint8_t tile[kTile][kTile + 4];
  const float scale = a.rule.scale(a.state, std::bit_cast<float>(a.amax[0]));
  const int64_t rows = Quantize::padded(a.rows);
  const int64_t columns = Quantize::padded(a.columns);
  const int64_t across = ceil_div(columns, kTile);
  const unsigned line = threadIdx.x / kQuadsInTile;
  const unsigned first = 4 * (threadIdx.x % kQuadsInTile);
  Amax amax;
  for (int64_t item = blockIdx.x; item < ceil_div(rows, kTile) * across; item += gridDim.x) {
    const Division at = divide(item, across);
    const int64_t top = at.quotient * kTile;
    const int64_t left = at.remainder * kTile;
    Quad x{};
    if (top + line < a.rows && left + first < a.columns)
      at_quad((top + line) * a.columns, left + first, a.columns,
              [&](auto place) { x = place.load(a.x); });
    amax.add(x);
    Codes codes;
    for (int i = 0; i < 4; ++i) {
      tile[first + i][line] = codes.lane[i] = __nv_cvt_float_to_fp8(
          x[i] * scale, __NV_SATFINITE, a.dtype == DType::float8e4m3 ? __NV_E4M3 : __NV_E5M2);
    }
    if (a.plain && top + line < rows && left + first < columns)
      Place<true>{(top + line) * columns + left + first}.store(codes, a.plain);
    if (!a.transposed) continue;
    __syncthreads();
    for (int i = 0; i < 4; ++i) codes.lane[i] = tile[line][first + i];
    if (left + line < columns && top + first < rows)
      Place<true>{(left + line) * rows + top + first}.store(codes, a.transposed);
    __syncthreads();
  }
  amax.hand_in(&a.amax[1]);
}

__global__ void update(const __grid_constant__ Quantize a) {
  const auto amax = std::bit_cast<float>(a.amax[1]);
  *a.inverse_scale = a.rule.inverse(a.state, amax);
  if (a.next_state) a.rule.update(a.state, amax, a.next_state);
}

}  // namespace

void launch(Stream stream, const Quantize& args) {
  check(cudaMemsetAsync(args.amax, 0, 2 * sizeof(unsigned), stream.handle), "cudaMemsetAsync");
  const int64_t tiles = ceil_div(args.rows, kTile) * ceil_div(args.columns, kTile);
  const int64_t blocks = std::min(tiles, int64_t{8} * stream.multiprocessors);
  start(stream, measure, blocks, kThreads, args);
  start(stream, quantize, blocks, kThreads, args);
  start(stream, update, 1, 1, args);
}

}  // namespace solder::cuda
