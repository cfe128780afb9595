// Kernels in which each element is on its own.
#include "arithmetic.cuh"
#include "quad.cuh"

namespace solder::cuda {
namespace {

/// Calls `body(place, row)` for each quad of a matrix.
template <class Body>
__device__ __forceinline__ void for_matrix(int64_t rows, int64_t columns, Body body) {
  const int64_t quads = quads_in(columns);
  for_items(rows * quads, [&](int64_t i) {
    const Division split = rows == 1 ? Division{0, i} : divide(i, quads);
    at_quad(split.quotient * columns, 4 * split.remainder, columns,
            [&](auto at) { body(at, split.quotient); });
  });
}

/// Activates `x` in place. Chooses the function once, so that all elements' arithmetic interleaves.
template <int kCount>
__device__ __forceinline__ void activate(Activation activation, Quad (&x)[kCount],
                                         Quad (&slope)[kCount]) {
  const auto all = [&](Activation::Kind kind) {
    unrolled<4 * kCount>([&](int i) {
      const Activated result = cuda::activate({kind, activation.alpha}, x[i / 4][i % 4]);
      x[i / 4].lane[i % 4] = result.value;
      slope[i / 4].lane[i % 4] = result.slope;
    });
  };
  switch (activation.kind) {
    case Activation::relu: return all(Activation::relu);
    case Activation::gelu: return all(Activation::gelu);
    case Activation::gelu_tanh: return all(Activation::gelu_tanh);
    case Activation::swish: return all(Activation::swish);
    default: return all(Activation::none);
  }
}

/// A thread's quads of a matrix, all in the same columns. Where the rows run out it takes its first
/// again, so it must load all before it stores any.
template <DType kType>
struct Batch {
  static constexpr int kCount = kBatch<kType>;
  TypedPlace<kType> at[kCount];

  static constexpr int64_t in_matrix(int64_t rows, int64_t columns) {
    return ceil_div(rows, kCount) * quads_in(columns);
  }
  __device__ __forceinline__ Batch(int64_t i, int64_t rows, int64_t columns) {
    const Division split = columns == 4 ? Division{i, 0} : divide(i, quads_in(columns));
    const int64_t first = split.quotient * columns;
    const int64_t apart = ceil_div(rows, kCount) * columns;
    each([&](int k) {
      const int64_t row = first + k * apart;
      at[k] = at[k].in(row < rows * columns ? row : first, 4 * split.remainder, columns);
    });
  }
  template <class Body>
  static __device__ __forceinline__ void each(Body body) {
    unrolled<kCount>(body);
  }
  __device__ __forceinline__ void fetch(Source x, Fetched<kType> (&quads)[kCount]) const {
    if (x) each([&](int k) { quads[k] = at[k].fetch(x); });
  }
};

struct Matrix {
  int64_t rows, columns;

  /// For an array whose columns mean nothing.
  static constexpr Matrix flat(int64_t count) {
    return count % 4 == 0 ? Matrix{count / 4, 4} : Matrix{1, count};
  }
};

/// The quad of a row that starts at element `first`, in the columns of `at`.
template <bool kWhole>
__device__ __forceinline__ Quad operand_at(Place<kWhole> at, Source x, int64_t first,
                                           bool repeats) {
  if (repeats) return Quad::all(get(x, first));
  return first % 4 == 0 ? Place<kWhole>{first + at.column, at.column, at.count}.load(x)
                        : Place<false>{first + at.column, at.column, at.count}.load(x);
}

template <DType kType>
__global__ void finish(const __grid_constant__ Finish a) {
  constexpr int kCount = kBatch<kType>;
  const Finishing& e = a.epilogue;
  for_items(Batch<kType>::in_matrix(a.rows, a.columns), [&](int64_t i) {
    const Batch<kType> b(i, a.rows, a.columns);
    Fetched<kType> x[kCount] = {};
    Fetched<kType> addend[kCount] = {};
    b.fetch(a.x, x);
    b.fetch(e.addend, addend);
    const Fetched<kType> bias = e.bias ? b.at[0].in_row().fetch(e.bias) : Fetched<kType>{};
    // The loads are under way while the mask is drawn.
    Kept kept[kCount] = {};
    if (e.random) {
      const RandomState state = *e.random;
      b.each([&](int k) { kept[k] = draw(e.dropout, state, b.at[k]); });
      if (e.mask) b.each([&](int k) { b.at[k].store(kept[k], e.mask); });
    } else if (e.saved_mask) {
      b.each([&](int k) { kept[k] = b.at[k].load(e.saved_mask); });
    }

    Quad y[kCount];
    Quad slope[kCount];
    b.each([&](int k) { y[k] = x[k]; });
    if (e.bias) b.each([&](int k) { y[k] = y[k] + bias; });
    activate(e.activation, y, slope);
    if (e.random || e.saved_mask) {
      b.each([&](int k) {
        const Quad multiplier = kept[k].times(static_cast<float>(e.dropout.scale));
        y[k] = y[k] * multiplier;
        slope[k] = slope[k] * multiplier;
      });
    }
    if (e.factor) {
      b.fetch(e.factor, x);
      b.each([&](int k) { y[k] = by_slope(y[k], x[k]); });
    }
    if (e.slope) b.each([&](int k) { b.at[k].store(slope[k], e.slope); });
    if (e.scale != 1) b.each([&](int k) { y[k] = y[k] * e.scale; });
    if (e.addend) b.each([&](int k) { y[k] = mul_add(addend[k], e.addend_scale, y[k]); });
    b.each([&](int k) { b.at[k].store(y[k], a.y); });
  });
}

template <DType kType>
__global__ void gate(const __grid_constant__ Gate a) {
  const Finishing& e = a.epilogue;
  for_items(a.rows * quads_in(a.columns), [&](int64_t i) {
    const Division split = divide(i, quads_in(a.columns));
    const auto place = [&](int64_t row) {
      return TypedPlace<kType>::in(row * a.columns, 4 * split.remainder, a.columns);
    };
    const auto active = place(2 * split.quotient + a.gate_is_first);
    const auto gating = place(2 * split.quotient + !a.gate_is_first);
    Quad z[1] = {active.load(a.z)};
    const Quad g = gating.load(a.z);
    const Quad multiplier = e.random ? dropout(e, place(split.quotient)) : Quad::all(1);
    Quad slope[1];
    activate(e.activation, z, slope);
    const Quad y = z[0] * multiplier;
    place(split.quotient).store(y * g, a.hidden);
    if (!e.slope) return;
    active.store(by_slope(g, slope[0] * multiplier), e.slope);
    gating.store(y, e.slope);
  });
}

template <DType kType>
__global__ void activation_grad(const __grid_constant__ ActivationGrad a) {
  constexpr int kCount = kBatch<kType>;
  const Matrix sizes = Matrix::flat(a.count);
  for_items(Batch<kType>::in_matrix(sizes.rows, sizes.columns), [&](int64_t i) {
    const Batch<kType> b(i, sizes.rows, sizes.columns);
    Fetched<kType> x[kCount] = {};
    Fetched<kType> dy[kCount] = {};
    b.fetch(a.x, x);
    b.fetch(a.dy, dy);
    Quad y[kCount];
    Quad slope[kCount];
    b.each([&](int k) { y[k] = x[k]; });
    activate(a.activation, y, slope);
    b.each([&](int k) { b.at[k].store(by_slope(dy[k], slope[k]), a.dx); });
  });
}

__global__ void sgd(const __grid_constant__ Sgd a) {
  const float rate = *a.rate;
  const bool skips = a.fault->site != 0 || (a.applies && !*a.applies);
  for_quads(a.count, [&](auto at) {
    const Quad w = at.load(a.w);
    const Quad g = at.load(a.g);
    at.store(skips ? w : mul_add(g, -rate, w), a.next);
  });
}

__global__ void adamw(const __grid_constant__ AdamW a) {
  __shared__ AdamWStep shared_step;  // Its two float64 powers cost more than a thread's own work.
  if (threadIdx.x == 0) shared_step = a.settings.at(*a.rate, *a.step);
  __syncthreads();
  const AdamWStep s = shared_step;
  const bool skips = a.fault->site != 0 || (a.applies && !*a.applies);
  for_quads(a.count, [&](auto at) {
    const Quad g = at.load(a.g);
    Quad w = at.load(a.w);
    Quad m = at.load(a.m);
    Quad v = at.load(a.v);
    if (!skips) {
      m = m * s.beta1 + g * (1 - s.beta1);
      v = v * s.beta2 + g * (1 - s.beta2) * g;
      const Quad direction =
          Quad::of([&](int i) { return m[i] / (std::sqrt(v[i] * s.v_correction) + s.epsilon); });
      w = w * s.keep - direction * s.step_size;
    }
    at.store(w, a.next_w);
    at.store(m, a.next_m);
    at.store(v, a.next_v);
  });
}

/// With `kOp` other than `where`, the op is fixed and the kernel needs far fewer registers.
template <Scalar kOp>
__global__ void map(const __grid_constant__ Map a) {
  const Scalar op = kOp == Scalar::where ? a.op : kOp;
  for_matrix(a.rows.count, a.columns, [&](auto at, int64_t row) {
    const Offsets<3> first(a.rows, row);
    const auto operand = [&](int k) {
      return a.x[k] ? operand_at(at, a.x[k], first.of[k], a.repeats[k]) : Quad{};
    };
    const Quad x0 = operand(0);
    const Quad x1 = operand(1);
    const Quad x2 = operand(2);
    at.store(Quad::of([&](int i) { return compute(op, x0[i], x1[i], x2[i]); }), a.y);
  });
}

__global__ void chain(const __grid_constant__ Chain a) {
  for_matrix(a.links[0].rows.count, a.columns, [&](auto at, int64_t row) {
    Quad y{};
#pragma unroll 1
    for (int k = 0; k < a.count; ++k) {
      const Chain::Link& link = a.links[k];
      const Quad x =
          link.x ? operand_at(at, link.x, Offsets<1>(link.rows, row).of[0], link.repeats) : Quad{};
      y = Quad::of([&](int i) {
        return compute(link.op, link.is_left ? x[i] : y[i], link.is_left ? y[i] : x[i], 0.0F);
      });
    }
    at.store(y, a.y);
  });
}

}  // namespace

void launch(Stream stream, const Chain& args) {
  start_items(stream, chain, args.links[0].rows.count * quads_in(args.columns), args);
}

void launch(Stream stream, const Gate& args) {
  with_type_of({args.z, args.hidden, args.epilogue.slope}, args.columns, [&]<DType kType>() {
    start_items(stream, gate<kType>, args.rows * quads_in(args.columns), args);
  });
}

void launch(Stream stream, Finish args) {
  const Finishing& e = args.epilogue;
  if (!e.bias) {
    const Matrix flat = Matrix::flat(args.rows * args.columns);
    args.rows = flat.rows;
    args.columns = flat.columns;
  }
  // A whole quad takes one group of random words.
  with_type_of({args.x, args.y, e.bias, e.factor, e.addend, e.slope},
               e.dropout.first % 4 == 0 ? args.columns : 1, [&]<DType kType>() {
                 start_items(stream, finish<kType>,
                             Batch<kType>::in_matrix(args.rows, args.columns), args);
               });
}

void launch(Stream stream, const ActivationGrad& args) {
  const Matrix flat = Matrix::flat(args.count);
  with_type_of({args.x, args.dy, args.dx}, flat.columns, [&]<DType kType>() {
    start_items(stream, activation_grad<kType>, Batch<kType>::in_matrix(flat.rows, flat.columns),
                args);
  });
}

void launch(Stream stream, const Sgd& args) {
  start_items(stream, sgd, quads_in(args.count), args);
}

void launch(Stream stream, const AdamW& args) {
  start_items(stream, adamw, quads_in(args.count), args);
}

void launch(Stream stream, const Map& args) {
  auto* kernel = map<Scalar::where>;
  if (args.op == Scalar::copy) kernel = map<Scalar::copy>;
  if (args.op == Scalar::add) kernel = map<Scalar::add>;
  if (args.op == Scalar::mul) kernel = map<Scalar::mul>;
  if (args.op == Scalar::by_slope) kernel = map<Scalar::by_slope>;
  start_items(stream, kernel, args.rows.count * quads_in(args.columns), args);
}

}  // namespace solder::cuda
