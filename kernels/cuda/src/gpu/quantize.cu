// Rounding to float8. One pass casts, transposes and finds the amax, since the scale comes from
// earlier steps. Only with no history must another pass find the amax first.
#include <cuda_fp8.h>

#include "quad.cuh"

namespace solder::cuda {
namespace {

constexpr int kTile = 64;
constexpr int kQuadsInTile = kTile / 4;
static_assert(kQuadsInTile * kQuadsInTile == kThreads);

/// As integers, magnitudes keep their order, and NaN comes last.
struct Amax {
  unsigned bits[1] = {};

  __device__ __forceinline__ void add(unsigned other) { bits[0] = std::max(bits[0], other); }
  __device__ __forceinline__ void add(Quad x) {
    for (const float lane : x.lane) add(std::bit_cast<unsigned>(std::abs(lane)));
  }
  __device__ __forceinline__ unsigned of_block() {
    combine_in_block(bits, 0U, [](unsigned a, unsigned b) { return std::max(a, b); });
    return bits[0];
  }
  __device__ __forceinline__ void hand_in(unsigned* of_blocks) {
    if (of_block(); threadIdx.x == 0) of_blocks[blockIdx.x] = bits[0];
  }
  static __device__ __forceinline__ float of_grid(const unsigned* of_blocks, int64_t count) {
    Amax amax;
    for (int64_t i = threadIdx.x; i < count; i += blockDim.x) amax.add(of_blocks[i]);
    return std::bit_cast<float>(amax.of_block());
  }
};

struct Pass {
  Quantize args;
  int64_t blocks;

  __device__ __forceinline__ unsigned* measured() const { return args.amax; }
  __device__ __forceinline__ unsigned* met() const { return args.amax + blocks; }
};

__global__ void measure(const __grid_constant__ Pass pass) {
  const Quantize& a = pass.args;
  if (!ScaleRule::is_empty(a.state)) return;
  Amax amax;
  for_quads(a.rows * a.columns, [&](auto at) { amax.add(at.load(a.x)); });
  amax.hand_in(pass.measured());
}

/// Four codes, the first in the low bits.
__device__ __forceinline__ uint32_t codes_of(Quad x, DType dtype) {
  const auto as = [&](__nv_fp8_interpretation_t format) {
    return __nv_cvt_float2_to_fp8x2({x[0], x[1]}, __NV_SATFINITE, format) |
           uint32_t{__nv_cvt_float2_to_fp8x2({x[2], x[3]}, __NV_SATFINITE, format)} << 16;
  };
  return dtype == DType::float8e4m3 ? as(__NV_E4M3) : as(__NV_E5M2);
}

/// A block takes a square tile, and a thread a square of four by four elements.
template <DType kType>
__global__ void quantize(const __grid_constant__ Pass pass) {
  __shared__ uint32_t tile[kTile][kQuadsInTile + 1];
  const Quantize& a = pass.args;
  const float measured =
      ScaleRule::is_empty(a.state) ? Amax::of_grid(pass.measured(), pass.blocks) : 0;
  const float scale = a.rule.scale(a.state, measured);
  if (blockIdx.x == 0 && threadIdx.x == 0) *a.inverse_scale = a.rule.inverse(a.state, measured);
  const int64_t rows = Quantize::padded(a.rows);
  const int64_t columns = Quantize::padded(a.columns);
  const int64_t tiles_across = ceil_div(columns, kTile);
  const int64_t down = 4 * int64_t{threadIdx.x / kQuadsInTile};
  const int64_t across = 4 * int64_t{threadIdx.x % kQuadsInTile};
  Amax amax;
  for (int64_t item = blockIdx.x; item < ceil_div(rows, kTile) * tiles_across; item += gridDim.x) {
    const Division at = divide(item, tiles_across);
    const int64_t top = at.quotient * kTile;
    const int64_t left = at.remainder * kTile;
    Fetched<kType> x[4] = {};
    unrolled<4>([&](int k) {
      if (top + down + k < a.rows && left + across < a.columns) {
        x[k] = TypedPlace<kType>::in((top + down + k) * a.columns, left + across, a.columns)
                   .fetch(a.x);
      }
    });
    uint32_t codes[4];
    unrolled<4>([&](int k) {
      amax.add(x[k]);
      codes[k] = codes_of(x[k] * scale, a.dtype);
    });
    if (a.plain && top + down < rows && left + across < columns) {
      unrolled<4>([&](int k) {
        Place<true>{(top + down + k) * columns + left + across}.store(codes[k], a.plain);
      });
    }
    if (!a.transposed) continue;
    unrolled<4>([&](int i) {
      uint32_t column = 0;
      unrolled<4>([&](int k) { column |= (codes[k] >> 8 * i & 0xff) << 8 * k; });
      tile[across + i][down / 4] = column;
    });
    __syncthreads();
    if (left + down < columns && top + across < rows) {
      unrolled<4>([&](int k) {
        Place<true>{(left + down + k) * rows + top + across}.store(tile[down + k][across / 4],
                                                                   a.transposed);
      });
    }
    __syncthreads();
  }
  if (a.next_state) amax.hand_in(pass.met());
}

__global__ void update(const __grid_constant__ Pass pass) {
  const float amax = Amax::of_grid(pass.met(), pass.blocks);
  if (threadIdx.x == 0) pass.args.rule.update(pass.args.state, amax, pass.args.next_state);
}

}  // namespace

int64_t Quantize::blocks_for(Stream stream, int64_t rows, int64_t columns) {
  return std::clamp<int64_t>(ceil_div(rows, kTile) * ceil_div(columns, kTile), 1,
                             int64_t{12} * stream.multiprocessors);
}

void launch(Stream stream, const Quantize& args) {
  const Pass pass{args, Quantize::blocks_for(stream, args.rows, args.columns)};
  start(stream, measure, pass.blocks, kThreads, pass, {"measure"});  // Idle after the first step.
  with_type_of({args.x}, args.columns, [&]<DType kType>() {
    start(stream, quantize<kType>, pass.blocks, kThreads, pass, cost_of(args));
  });
  if (args.next_state) start(stream, update, 1, kThreads, pass, {"update_scale", 4 * pass.blocks});
}

}  // namespace solder::cuda
