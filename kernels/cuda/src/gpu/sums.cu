// Sums along an axis. A long axis is cut into parts, whose sums a second launch adds.
#include "quad.cuh"

namespace solder::cuda {
namespace {

struct Stage {
  Sum sum;        ///< Its `y` is [outer, parts, inner].
  int64_t parts;  ///< Each takes the same whole number of quads or rows, but the last.
};

/// Sums the terms at `place(i)`, for each i from `begin` up to `end` by `step`.
template <DType kType, class Where>
__device__ __forceinline__ Quad sum_terms(const Sum& a, int64_t begin, int64_t end, int64_t step,
                                          Where place) {
  constexpr int kCount = kType == kAnyType ? 1 : 4;
  Quad total{};
  for (; begin < end; begin += kCount * step) {
    const auto each = [&](auto body) {
      unrolled<kCount>([&](int k) {
        if (begin + k * step < end) body(k, place(begin + k * step));
      });
    };
    Fetched<kType> x[kCount] = {};
    each([&](int k, auto at) { x[k] = at.fetch(a.x); });
    unrolled<kCount>([&](int k) { total = total + x[k]; });
  }
  return total;
}

/// `inner` is 1. A block takes a part of a row.
template <DType kType>
__global__ void sum_rows(const __grid_constant__ Stage stage) {
  const Sum& a = stage.sum;
  const int64_t width = 4 * ceil_div(quads_in(a.length), stage.parts);
  for (int64_t item = blockIdx.x; item < a.outer * stage.parts; item += gridDim.x) {
    const Division split = divide(item, stage.parts);
    const int64_t begin = split.remainder * width;
    const int64_t end = std::min(begin + width, a.length);
    const auto place = [&](int64_t i) {
      return TypedPlace<kType>::in(split.quotient * a.length, i, end);
    };
    float total[1] = {
        sum_terms<kType>(a, begin + int64_t{4} * threadIdx.x, end, int64_t{4} * blockDim.x, place)
            .sum()};
    sum_in_block(total);
    if (threadIdx.x == 0) put(a.y, item, total[0] / a.divisor);
  }
}

/// A block takes `blockDim.x` quads of columns, and `blockDim.y` of a part's rows at a time.
template <DType kType>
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
    const int64_t top = part.quotient * a.length;
    Quad total = sum_terms<kType>(a, (top + part.remainder * height + threadIdx.y) * a.inner,
                                  (top + end) * a.inner, blockDim.y * a.inner, [&](int64_t row) {
                                    return TypedPlace<kType>::in(row, column, a.inner);
                                  });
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

constexpr int kStrip = 8;

/// Some of a column's lines, taken together.
struct Partial {
  float total, count, squares;  ///< For moments, the first is the mean.

  static __device__ __forceinline__ Partial at(const LineSum& sum, int64_t line, int64_t column) {
    if (sum.rule != LineSum::Rule::moments) return {sum.lines[line * sum.width + column], 0, 0};
    const float* first = sum.lines + 3 * line * sum.width + column;
    return {first[sum.width], first[0], first[2 * sum.width]};
  }
  __device__ __forceinline__ void take(LineSum::Rule rule, Partial x) {
    if (rule == LineSum::Rule::add) {
      total += x.total;
    } else if (rule == LineSum::Rule::max) {
      total = total > x.total || total != total ? total : x.total;
    } else if (x.count > 0) {
      const float step = x.total - total;
      const float share = x.count / (count + x.count);
      squares += x.squares + step * share * count * step;
      total = fmaf(step, share, total);
      count += x.count;
    }
  }
};

/// A block takes a strip of one sum's columns, and its threads take the lines in turn.
__global__ void add_lines(const __grid_constant__ AddLines a) {
  __shared__ Partial of_thread[kThreads];
  int64_t first = 0;
  for (int n = 0; n < a.count; ++n) {
    const LineSum& sum = a.sums[n];
    const int64_t strips = ceil_div(sum.width, kStrip);
    for (int64_t strip = (blockIdx.x + gridDim.x - first % gridDim.x) % gridDim.x; strip < strips;
         strip += gridDim.x) {
      const int64_t column = strip * kStrip + threadIdx.x % kStrip;
      Partial own{};
      for (int64_t line = threadIdx.x / kStrip; line < sum.count && column < sum.width;
           line += kThreads / kStrip)
        own.take(sum.rule, Partial::at(sum, line, column));
      of_thread[threadIdx.x] = own;
      __syncthreads();
      if (threadIdx.x < kStrip && column < sum.width) {
        for (int other = kStrip; other < kThreads; other += kStrip)
          own.take(sum.rule, of_thread[threadIdx.x + other]);
        put(sum.y, column, own.total / sum.divisor);
        if (sum.rule == LineSum::Rule::moments)
          put(sum.y, sum.width + column, own.squares / own.count);
      }
      __syncthreads();
    }
    first += strips;
  }
}

/// Enough to fill the GPU, if each part still has real work.
int64_t parts_for(Stream stream, int64_t outer, int64_t length, int64_t inner) {
  const int64_t blocks = std::max<int64_t>(1, outer * ceil_div(quads_in(inner), kWarp));
  const int64_t least_length = inner == 1 ? 16 * kThreads : 64;
  return std::max<int64_t>(
      1, std::min(length / least_length, int64_t{32} * stream.multiprocessors / blocks));
}

void start_stage(Stream stream, const Stage& stage) {
  const Sum& a = stage.sum;
  const int64_t lines = a.outer * stage.parts;
  with_type_of({a.x}, a.inner == 1 ? a.length : a.inner, [&]<DType kType>() {
    if (a.inner == 1) {
      const int64_t quads = quads_in(a.length) / stage.parts;
      return start(stream, sum_rows<kType>, lines, threads_for(ceil_div(quads, 4), kThreads), stage,
                   cost_of(a, stage.parts));
    }
    // With little to do, narrow tiles make more blocks and shorter loops.
    const int64_t quads = quads_in(a.inner);
    const unsigned width =
        quads >= kWarp && lines * quads >= int64_t{kWarp} * stream.multiprocessors ? kWarp : 8;
    start(stream, sum_columns<kType>, lines * ceil_div(quads, width), dim3(width, kThreads / width),
          stage, cost_of(a, stage.parts));
  });
}

}  // namespace

void launch(Stream stream, const AddLines& args) {
  int64_t strips = 0;
  for (int n = 0; n < args.count; ++n) strips += ceil_div(args.sums[n].width, kStrip);
  start(stream, add_lines, strips, kThreads, args);
}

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
