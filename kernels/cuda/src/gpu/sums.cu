// Sums along an axis. A long axis is cut into parts, whose sums a second launch adds.
#include "quad.cuh"

namespace solder::cuda {
namespace {

struct Stage {
  Sum sum;        ///< Its `y` is [outer, parts, inner].
  int64_t parts;  ///< Each takes the same whole number of quads or rows, but the last.
};

template <bool kWhole>
__device__ __forceinline__ Quad term(const Sum& a, Place<kWhole> at) {
  Quad x = at.load(a.x);
  if (!a.scaled) return x;
  if (a.factor) x = x * at.load(a.factor);
  x = x * (a.mask ? at.load(a.mask).times(a.mask_scale) : Quad::all(a.mask_scale));
  at.store(x, a.scaled);
  return x;
}

/// `inner` is 1. A block takes a part of a row.
__global__ void sum_rows(const __grid_constant__ Stage stage) {
  const Sum& a = stage.sum;
  const int64_t width = 4 * ceil_div(quads_in(a.length), stage.parts);
  for (int64_t item = blockIdx.x; item < a.outer * stage.parts; item += gridDim.x) {
    const Division split = divide(item, stage.parts);
    const int64_t begin = split.remainder * width;
    const int64_t end = std::min(begin + width, a.length);
    float total[1] = {};
    for (int64_t i = begin + int64_t{4} * threadIdx.x; i < end; i += int64_t{4} * blockDim.x)
      at_quad(split.quotient * a.length, i, end, [&](auto at) { total[0] += term(a, at).sum(); });
    sum_in_block(total);
    if (threadIdx.x == 0) put(a.y, item, total[0] / a.divisor);
  }
}

/// A block takes `blockDim.x` quads of columns, and `blockDim.y` of a part's rows at a time.
__global__ void sum_columns(const __grid_constant__ Stage stage) {
  __shared__ Quad totals[kThreads];
  const Sum& a = stage.sum;
  const int64_t tiles = ceil_div(quads_in(a.inner), blockDim.x);
  const int64_t height = ceil_div(a.length, stage.parts);
  for (int64_t item = blockIdx.x; item < a.outer * stage.parts * tiles; item += gridDim.x) {
    const Division tile = divide(item, tiles);
    const Division part = divide(tile.quotient, stage.parts);
    const int64_t column = 4 * (tile.remainder * blockDim.x + threadIdx.x);
    const int64_t end = column < a.inner ? std::min((part.remainder + 1) * height, a.length) : 0;
    Quad total{};
    for (int64_t row = part.remainder * height + threadIdx.y; row < end; row += blockDim.y) {
      at_quad((part.quotient * a.length + row) * a.inner, column, a.inner,
              [&](auto at) { total = total + term(a, at); });
    }
    totals[threadIdx.y * blockDim.x + threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.y == 0 && column < a.inner) {
      for (unsigned y = 1; y < blockDim.y; ++y)
        total = total + totals[y * blockDim.x + threadIdx.x];
      total = Quad::of([&](int i) { return total[i] / a.divisor; });
      at_quad(tile.quotient * a.inner, column, a.inner, [&](auto at) { at.store(total, a.y); });
    }
    __syncthreads();
  }
}

/// Enough to fill the GPU, if each part still has real work.
int64_t parts_for(Stream stream, int64_t outer, int64_t length, int64_t inner) {
  const int64_t blocks = std::max<int64_t>(1, outer * ceil_div(quads_in(inner), kWarp));
  const int64_t least_length = inner == 1 ? 16 * kThreads : 64;
  return std::max<int64_t>(
      1, std::min(length / least_length, int64_t{16} * stream.multiprocessors / blocks));
}

void start_stage(Stream stream, const Stage& stage) {
  const Sum& a = stage.sum;
  const int64_t lines = a.outer * stage.parts;
  if (a.inner == 1) {
    const int64_t quads = quads_in(a.length) / stage.parts;
    return start(stream, sum_rows, lines, threads_for(ceil_div(quads, 4), kThreads), stage);
  }
  // With little to do, narrow tiles make more blocks and shorter loops.
  const int64_t quads = quads_in(a.inner);
  const unsigned width =
      quads >= kWarp && lines * quads >= int64_t{kWarp} * stream.multiprocessors ? kWarp : 8;
  start(stream, sum_columns, lines * ceil_div(quads, width), dim3(width, kThreads / width), stage);
}

}  // namespace

int64_t Sum::scratch_for(Stream stream, int64_t outer, int64_t length, int64_t inner) {
  const int64_t parts = parts_for(stream, outer, length, inner);
  return parts == 1 ? 0 : outer * parts * inner;
}

void launch(Stream stream, const Sum& args) {
  const int64_t parts = args.scratch ? parts_for(stream, args.outer, args.length, args.inner) : 1;
  if (parts == 1) return start_stage(stream, {args, 1});
  Sum first = args;
  first.y = {args.scratch, DType::float32};
  first.divisor = 1;
  start_stage(stream, {first, parts});
  start_stage(stream, {{first.y, args.y, nullptr, args.outer, parts, args.inner, args.divisor}, 1});
}

}  // namespace solder::cuda
