// Norms and softmax. A block takes a row, which its threads keep in registers between passes.
// Any part of a row that is too wide for that is read again.
#include <cmath>

#include "quad.cuh"

namespace solder::cuda {
namespace {

constexpr int kRowThreads = 512;
// The quads that a thread keeps. Going backward it keeps ten arrays of them.
constexpr int kForward = 4;
constexpr int kBackward = 2;

template <DType kType>
struct RowPlace : TypedPlace<kType> {
  int slot;  ///< Which of the thread's kept quads this is, or -1. A constant, once inlined.
};

template <DType kType, int kKept>
struct Row {
  int64_t first, columns;

  template <class Body>
  __device__ __forceinline__ void each_kept(Body body) const {
    unrolled<kKept>([&](int slot) {
      const unsigned column = 4 * (slot * blockDim.x + threadIdx.x);
      if (column < columns) body(place(column, slot));
    });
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
  __device__ __forceinline__ RowPlace<kType> place(int64_t column, int slot) const {
    return {TypedPlace<kType>::in(first, column, columns), slot};
  }
};

/// A thread's share of one row of `array`.
template <DType kType, int kKept>
struct Held {
  Source array;
  Fetched<kType> kept[kKept] = {};

  /// Starts all the loads before any of them is needed. A null array is zeros.
  __device__ __forceinline__ Held(const Row<kType, kKept>& row, Source from) : array(from) {
    if (array) row.each_kept([&](auto at) { kept[at.slot] = at.fetch(array); });
  }
  __device__ __forceinline__ Quad operator[](RowPlace<kType> at) const {
    if (at.slot >= 0) return kept[at.slot];
    return array ? at.load(array) : Quad{};
  }
};

/// Sums of a thread's columns over its block's rows, which end up in the block's row of `parts`.
struct ColumnTotals {
  float* parts;
  Quad kept[kBackward] = {};

  template <DType kType>
  __device__ __forceinline__ void add(RowPlace<kType> at, int64_t columns, Quad x) {
    if (at.slot >= 0) {
      kept[at.slot] = kept[at.slot] + x;
    } else if (parts) {
      float* row = parts + blockIdx.x * columns;
      at.in_row().store(at.in_row().load(row) + x, row);
    }
  }
  /// Also before the first row, to clear the columns that are not kept.
  template <DType kType>
  __device__ __forceinline__ void store(RowPlace<kType> at) const {
    if (parts) at.store(at.slot >= 0 ? kept[at.slot] : Quad{}, parts);
  }
};

/// Measured from a first estimate of the mean, which takes out that estimate's rounding error.
struct Spread {
  float offset, inverse_deviation;

  __device__ __forceinline__ Spread(float mean, float mean_square, float epsilon, bool centres)
      : offset(centres ? mean : 0),
        inverse_deviation(1 / std::sqrt(std::fmax(mean_square - offset * offset, 0.0F) + epsilon)) {
  }
  __device__ __forceinline__ Quad unit(Quad centred) const {
    return (centred - offset) * inverse_deviation;
  }
};

template <DType kType>
__global__ void __launch_bounds__(kRowThreads) norm(const __grid_constant__ Norm a) {
  const Finishing& e = a.before;
  const float share = 1 / static_cast<float>(a.columns);
  for (int64_t r = blockIdx.x; r < a.rows; r += gridDim.x) {
    const Row<kType, kForward> row{r * a.columns, a.columns};
    const Held x(row, a.x);
    const Held addend(row, e.addend);
    const Target sums = a.sum ? a.sum : a.y;
    Quad kept[kForward] = {};
    Quad partial{};
    row.each([&](auto at) {
      Quad sum = x[at];
      if (e.bias) sum = sum + at.in_row().load(e.bias);
      if (e.random) sum = sum * dropout(e, at);
      if (e.addend || e.scale != 1) sum = mul_add(addend[at], e.addend_scale, sum * e.scale);
      if (at.slot >= 0) kept[at.slot] = sum;
      if (at.slot < 0 || a.sum) at.store(sum, sums);
      partial = partial + sum;
    });
    float total[1] = {partial.sum()};
    if (a.centres) sum_in_block(total);
    const float mean = a.centres ? total[0] * share : 0;
    const auto centred = [&](auto at) {
      return at.within((at.slot >= 0 ? kept[at.slot] : at.load(sums)) - mean);
    };

    Quad first{};
    Quad second{};
    row.each([&](auto at) {
      const Quad c = centred(at);
      first = first + c;
      second = mul_add(c, c, second);
    });
    float moments[2] = {first.sum(), second.sum()};
    sum_in_block(moments);
    const Spread spread(moments[0] * share, moments[1] * share, a.epsilon, a.centres);
    row.each([&](auto at) {
      const Quad unit = spread.unit(centred(at));
      const Quad scale = at.in_row().load(a.scale);
      at.store(a.shift ? mul_add(unit, scale, at.in_row().load(a.shift)) : unit * scale, a.y);
    });
  }
}

template <DType kType>
__global__ void __launch_bounds__(kRowThreads) norm_grad(const __grid_constant__ NormGrad a) {
  using BackwardRow = Row<kType, kBackward>;
  const float share = 1 / static_cast<float>(a.columns);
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
  constexpr bool kHasRoom = kType != kAnyType;  // In its registers, for the scale and an addend.
  const Held scale(row_at(0), kHasRoom ? a.scale : Source{});
  Held next_x(row_at(blockIdx.x), a.x);
  Held next_dy(row_at(blockIdx.x), a.dy);
  Held next_addend(row_at(blockIdx.x), a.addend);
  for (int64_t r = blockIdx.x; r < a.rows; r += gridDim.x) {
    const BackwardRow row = row_at(r);
    const Held x = next_x;
    const Held dy = next_dy;
    const Held addend = kHasRoom ? next_addend : Held(row, a.addend);
    next_x = Held(row_at(r + gridDim.x), a.x);
    next_dy = Held(row_at(r + gridDim.x), a.dy);
    if (kHasRoom) next_addend = Held(row_at(r + gridDim.x), a.addend);
    Kept masks[kBackward] = {};
    if (a.mask) row.each_kept([&](auto at) { masks[at.slot] = at.load(a.mask); });
    const auto scale_at = [&](auto at) {
      return kHasRoom && at.slot >= 0 ? scale[at] : at.in_row().load(a.scale);
    };

    float total[1] = {};
    row.each([&](auto at) { total[0] += x[at].sum(); });
    if (a.centres) sum_in_block(total);
    const float mean = a.centres ? total[0] * share : 0;

    float sums[4] = {};
    row.each([&](auto at) {
      const Quad centred = at.within(x[at] - mean);
      const Quad g = dy[at] * scale_at(at);
      unrolled<4>([&](int i) {
        sums[0] += centred[i];
        sums[1] = std::fma(centred[i], centred[i], sums[1]);
        sums[2] += g[i];
        sums[3] = std::fma(g[i], centred[i], sums[3]);
      });
    });
    sum_in_block(sums);
    const Spread spread(sums[0] * share, sums[1] * share, a.epsilon, a.centres);
    const float mean_g = a.centres ? sums[2] * share : 0;
    const float mean_g_unit = (sums[3] * share - spread.offset * mean_g) * spread.inverse_deviation;

    row.each([&](auto at) {
      const Quad d = dy[at];
      const Quad unit = spread.unit(x[at] - mean);
      Quad dx = mul_add(unit, -mean_g_unit, d * scale_at(at) - mean_g) * spread.inverse_deviation;
      if (a.addend) dx = mul_add(addend[at], a.addend_scale, dx);
      at.store(dx, a.dx);
      if (a.dropped) {
        const auto kept = [&] { return at.slot >= 0 ? masks[at.slot] : at.load(a.mask); };
        dx = dx * (a.mask ? kept().times(a.mask_scale) : Quad::all(a.mask_scale));
        at.store(dx, a.dropped);
      }
      dscale.add(at, a.columns, d * unit);
      dshift.add(at, a.columns, d);
      dbias.add(at, a.columns, dx);
    });
  }
  totals_row.each_kept(store_totals);
}

template <DType kType>
__global__ void __launch_bounds__(kRowThreads) softmax_rows(const __grid_constant__ Softmax a) {
  for (int64_t r = blockIdx.x; r < a.outer; r += gridDim.x) {
    const Row<kType, kForward> row{r * a.length, a.length};
    const Held x(row, a.x);
    float top[1] = {-INFINITY};
    row.each([&](auto at) {
      for (const float element : at.within(x[at], -INFINITY).lane)
        top[0] = std::fmax(top[0], element);
    });
    combine_in_block(top, -INFINITY, [](float p, float q) { return std::fmax(p, q); });
    const auto power = [&](auto at) {
      const Quad shifted = x[at] - top[0];
      return at.within(Quad::of([&](int i) { return std::exp(shifted[i]); }));
    };
    Quad powers[kForward] = {};
    float total[1] = {};
    row.each([&](auto at) {
      total[0] += (at.slot >= 0 ? powers[at.slot] = power(at) : power(at)).sum();
    });
    sum_in_block(total);
    if (a.logarithm) {
      const float log_total = std::log(total[0]);
      row.each([&](auto at) { at.store(x[at] - top[0] - log_total, a.y); });
    } else {
      const float share = 1 / total[0];
      row.each(
          [&](auto at) { at.store((at.slot >= 0 ? powers[at.slot] : power(at)) * share, a.y); });
    }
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
    const auto sum = static_cast<float>(total);
    for (int64_t i = first; i < last; i += a.inner) {
      const float shifted = get(a.x, i) - top;
      put(a.y, i, a.logarithm ? shifted - std::log(sum) : std::exp(shifted) / sum);
    }
  });
}

unsigned row_threads(int64_t columns, int kept) {
  return threads_for(ceil_div(quads_in(columns), kept), kRowThreads);
}

}  // namespace

void launch(Stream stream, const Norm& args) {
  const Finishing& e = args.before;
  with_type_of({args.x, args.scale, args.shift, args.sum, args.y, e.bias, e.addend}, args.columns,
               [&]<DType kType>() {
                 start(stream, norm<kType>, args.rows, row_threads(args.columns, kForward), args);
               });
}

// As many blocks as run at once, unless their sums would be a large share of the traffic.
int64_t NormGrad::parts_for(Stream stream, int64_t rows, int64_t columns) {
  const int64_t resident = kRowThreads / row_threads(columns, kBackward);
  return std::clamp<int64_t>(rows / 4, 1, resident * stream.multiprocessors);
}

void launch(Stream stream, const NormGrad& args) {
  with_type_of({args.x, args.dy, args.scale, args.addend, args.dx, args.dropped}, args.columns,
               [&]<DType kType>() {
                 start(stream, norm_grad<kType>, args.parts, row_threads(args.columns, kBackward),
                       args);
               });
}

void launch(Stream stream, const Softmax& args) {
  if (args.inner != 1) return start_items(stream, softmax_columns, args.outer * args.inner, args);
  with_type_of({args.x, args.y}, args.length, [&]<DType kType>() {
    start(stream, softmax_rows<kType>, args.outer, row_threads(args.length, kForward), args);
  });
}

}  // namespace solder::cuda
