// Norms and softmax. A block takes a row, which its threads keep in registers between passes.
// Any part of a row that is too wide for that is read again.
#include <cmath>

#include "quad.cuh"

namespace solder::cuda {
namespace {

constexpr int kRowThreads = 512;
// The quads that a thread keeps. Going backward it keeps five arrays of them.
constexpr int kForward = 4;
constexpr int kBackward = 2;

template <bool kWhole>
struct RowPlace : Place<kWhole> {
  int slot;  ///< Which of the thread's kept quads this is, or -1. A constant, once inlined.
};

template <bool kWhole, int kKept>
struct Row {
  int64_t first, columns;

  template <class Body>
  __device__ __forceinline__ void each_kept(Body body) const {
#pragma unroll
    for (int slot = 0; slot < kKept; ++slot) {
      const unsigned column = 4 * (slot * blockDim.x + threadIdx.x);
      if (column < columns) body(place(column, slot));
    }
  }
  template <class Body>
  __device__ __forceinline__ void each(Body body) const {
    each_kept(body);
    const int64_t step = int64_t{4} * blockDim.x;
#pragma unroll 1
    for (int64_t column = kKept * step + int64_t{4} * threadIdx.x; column < columns; column += step)
      body(place(column, -1));
  }

 private:
  __device__ __forceinline__ RowPlace<kWhole> place(int64_t column, int slot) const {
    const int count = kWhole ? 4 : static_cast<int>(std::min<int64_t>(4, columns - column));
    return {{first + column, column, count}, slot};
  }
};

/// A thread's share of one row of `array`.
template <int kKept>
struct Held {
  Source array;
  Quad kept[kKept] = {};

  /// Starts all the loads before any of them is needed. A null array is zeros.
  template <bool kWhole>
  __device__ __forceinline__ Held(const Row<kWhole, kKept>& row, Source from) : array(from) {
    if (array) row.each_kept([&](auto at) { kept[at.slot] = at.load(array); });
  }
  template <bool kWhole>
  __device__ __forceinline__ Quad operator[](RowPlace<kWhole> at) const {
    return at.slot >= 0 ? kept[at.slot] : (array ? at.load(array) : Quad{});
  }
};

/// Sums of a thread's columns over its block's rows, which end up in the block's row of `parts`.
struct ColumnTotals {
  float* parts;
  Quad kept[kBackward] = {};

  template <bool kWhole>
  __device__ __forceinline__ void add(RowPlace<kWhole> at, int64_t columns, Quad x) {
    if (at.slot >= 0) {
      kept[at.slot] = kept[at.slot] + x;
    } else if (parts) {
      float* row = parts + blockIdx.x * columns;
      at.in_row().store(at.in_row().load(row) + x, row);
    }
  }
  /// Also before the first row, to clear the columns that are not kept.
  template <bool kWhole>
  __device__ __forceinline__ void store(RowPlace<kWhole> at) const {
    if (parts) at.store(at.slot >= 0 ? kept[at.slot] : Quad{}, parts);
  }
};

/// Measured from a first estimate of the mean, which takes out that estimate's rounding error.
struct Spread {
  float offset, inverse_deviation;

  __device__ __forceinline__ Spread(float sum, float squares, float length, float epsilon,
                                    bool centres)
      : offset(centres ? sum / length : 0),
        inverse_deviation(
            1 / std::sqrt(std::fmax(squares / length - offset * offset, 0.0F) + epsilon)) {}
  __device__ __forceinline__ Quad unit(Quad centred) const {
    return (centred - offset) * inverse_deviation;
  }
};

template <bool kWhole>
__global__ void __launch_bounds__(kRowThreads) norm(const __grid_constant__ Norm a) {
  const Finishing& e = a.before;
  const auto length = static_cast<float>(a.columns);
  for (int64_t r = blockIdx.x; r < a.rows; r += gridDim.x) {
    const Row<kWhole, kForward> row{r * a.columns, a.columns};
    Held x(row, a.x);
    const Held addend(row, e.addend);
    const Target sums = a.sum ? a.sum : a.y;
    float total[1] = {};
    row.each([&](auto at) {
      Quad sum = x[at];
      if (e.bias) sum = sum + at.in_row().load(e.bias);
      if (e.random) sum = sum * dropout(e, at);
      sum = sum * e.scale + addend[at] * e.addend_scale;
      if (at.slot >= 0) x.kept[at.slot] = sum;
      if (at.slot < 0 || a.sum) at.store(sum, sums);
      total[0] += sum.sum();
    });
    x.array = sums;
    if (a.centres) sum_in_block(total);
    const float mean = a.centres ? total[0] / length : 0;

    float moments[2] = {};
    row.each([&](auto at) {
      const Quad centred = at.within(x[at] - mean);
      moments[0] += centred.sum();
      moments[1] += (centred * centred).sum();
    });
    sum_in_block(moments);
    const Spread spread(moments[0], moments[1], length, a.epsilon, a.centres);
    row.each([&](auto at) {
      const Quad y = spread.unit(x[at] - mean) * at.in_row().load(a.scale);
      at.store(a.shift ? y + at.in_row().load(a.shift) : y, a.y);
    });
  }
}

template <bool kWhole>
__global__ void __launch_bounds__(kRowThreads) norm_grad(const __grid_constant__ NormGrad a) {
  using BackwardRow = Row<kWhole, kBackward>;
  const auto length = static_cast<float>(a.columns);
  ColumnTotals dscale{a.dscale};
  ColumnTotals dshift{a.dshift};
  ColumnTotals dbias{a.dbias};
  const BackwardRow totals_row{blockIdx.x * a.columns, a.columns};
  const auto store_totals = [&](auto at) {
    dscale.store(at);
    dshift.store(at);
    dbias.store(at);
  };
  totals_row.each(store_totals);

  // Few blocks fit a multiprocessor, so each loads its next row while it works on this one.
  const auto row_at = [&](int64_t r) {
    return BackwardRow{r * a.columns, r < a.rows ? a.columns : 0};
  };
  Held next_x(row_at(blockIdx.x), a.x);
  Held next_dy(row_at(blockIdx.x), a.dy);
  for (int64_t r = blockIdx.x; r < a.rows; r += gridDim.x) {
    const BackwardRow row = row_at(r);
    const Held x = next_x;
    const Held dy = next_dy;
    const Held addend(row, a.addend);
    next_x = Held(row_at(r + gridDim.x), a.x);
    next_dy = Held(row_at(r + gridDim.x), a.dy);

    float total[1] = {};
    row.each([&](auto at) { total[0] += x[at].sum(); });
    if (a.centres) sum_in_block(total);
    const float mean = a.centres ? total[0] / length : 0;

    float sums[4] = {};
    row.each([&](auto at) {
      const Quad centred = at.within(x[at] - mean);
      const Quad g = dy[at] * at.in_row().load(a.scale);
      sums[0] += centred.sum();
      sums[1] += (centred * centred).sum();
      sums[2] += g.sum();
      sums[3] += (g * centred).sum();
    });
    sum_in_block(sums);
    const Spread spread(sums[0], sums[1], length, a.epsilon, a.centres);
    const float mean_g = a.centres ? sums[2] / length : 0;
    const float mean_g_unit =
        (sums[3] / length - spread.offset * mean_g) * spread.inverse_deviation;

    row.each([&](auto at) {
      const Quad d = dy[at];
      const Quad unit = spread.unit(x[at] - mean);
      const Quad g = d * at.in_row().load(a.scale);
      Quad dx = (g - mean_g - unit * mean_g_unit) * spread.inverse_deviation +
                addend[at] * a.addend_scale;
      at.store(dx, a.dx);
      if (a.dropped) {
        dx = dx * (a.mask ? at.load(a.mask).times(a.mask_scale) : Quad::all(a.mask_scale));
        at.store(dx, a.dropped);
      }
      dscale.add(at, a.columns, d * unit);
      dshift.add(at, a.columns, d);
      dbias.add(at, a.columns, dx);
    });
  }
  totals_row.each_kept(store_totals);
}

__device__ __forceinline__ float softmax_of(float shifted, float total, bool logarithm) {
  return logarithm ? shifted - std::log(total) : std::exp(shifted) / total;
}

template <bool kWhole>
__global__ void __launch_bounds__(kRowThreads) softmax_rows(const __grid_constant__ Softmax a) {
  for (int64_t r = blockIdx.x; r < a.outer; r += gridDim.x) {
    const Row<kWhole, kForward> row{r * a.length, a.length};
    const Held x(row, a.x);
    float top[1] = {-INFINITY};
    row.each([&](auto at) {
      for (const float element : at.within(x[at], -INFINITY).lane)
        top[0] = std::fmax(top[0], element);
    });
    combine_in_block(top, [](float p, float q) { return std::fmax(p, q); });
    float total[1] = {};
    row.each([&](auto at) {
      const Quad shifted = x[at] - top[0];
      total[0] += at.within(Quad::of([&](int i) { return std::exp(shifted[i]); })).sum();
    });
    sum_in_block(total);
    row.each([&](auto at) {
      const Quad shifted = x[at] - top[0];
      at.store(Quad::of([&](int i) { return softmax_of(shifted[i], total[0], a.logarithm); }), a.y);
    });
  }
}

/// Along an inner axis, a thread takes a whole line, and its neighbours the lines beside it.
__global__ void softmax_columns(const __grid_constant__ Softmax a) {
  for_items(a.outer * a.inner, [&](int64_t line) {
    const Division split = divide(line, a.inner);
    const int64_t first = split.quotient * a.length * a.inner + split.remainder;
    const int64_t last = first + a.length * a.inner;
    float top = -INFINITY;
    double total = 0;
    for (int64_t i = first; i < last; i += a.inner) top = std::fmax(top, get(a.x, i));
    for (int64_t i = first; i < last; i += a.inner) total += std::exp(get(a.x, i) - top);
    for (int64_t i = first; i < last; i += a.inner)
      put(a.y, i, softmax_of(get(a.x, i) - top, static_cast<float>(total), a.logarithm));
  });
}

unsigned row_threads(int64_t columns, int kept) {
  return threads_for(ceil_div(quads_in(columns), kept), kRowThreads);
}

}  // namespace

void launch(Stream stream, const Norm& args) {
  start(stream, args.columns % 4 == 0 ? norm<true> : norm<false>, args.rows,
        row_threads(args.columns, kForward), args);
}

// As many blocks as run at once, unless their sums would be a large share of the traffic.
int64_t NormGrad::parts_for(Stream stream, int64_t rows, int64_t columns) {
  const int64_t resident = kRowThreads / row_threads(columns, kBackward);
  return std::clamp<int64_t>(rows / 4, 1, resident * stream.multiprocessors);
}

void launch(Stream stream, const NormGrad& args) {
  start(stream, args.columns % 4 == 0 ? norm_grad<true> : norm_grad<false>, args.parts,
        row_threads(args.columns, kBackward), args);
}

void launch(Stream stream, const Softmax& args) {
  if (args.inner != 1) return start_items(stream, softmax_columns, args.outer * args.inner, args);
  start(stream, args.length % 4 == 0 ? softmax_rows<true> : softmax_rows<false>, args.outer,
        row_threads(args.length, kForward), args);
}

}  // namespace solder::cuda
