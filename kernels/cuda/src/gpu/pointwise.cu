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

__device__ __forceinline__ Quad activate(Activation activation, Quad x, Quad& slope) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Activated result = cuda::activate(activation, x[i]);
    x.lane[i] = result.value;
    slope.lane[i] = result.slope;
  }
  return x;
}

/// The quad of a row that starts at element `first`, in the columns of `at`.
template <bool kWhole>
__device__ __forceinline__ Quad operand_at(Place<kWhole> at, Source x, int64_t first,
                                           bool repeats) {
  if (repeats) return Quad::all(get(x, first));
  return first % 4 == 0 ? Place<kWhole>{first + at.column, at.column, at.count}.load(x)
                        : Place<false>{first + at.column, at.column, at.count}.load(x);
}

__global__ void finish(const __grid_constant__ Finish a) {
  const Finishing& e = a.epilogue;
  for_matrix(a.rows, a.columns, [&](auto at, int64_t /*row*/) {
    Quad y = at.load(a.x);
    const Quad factor = e.factor ? at.load(e.factor) : Quad{};
    const Quad addend = e.addend ? at.load(e.addend) : Quad{};
    const Quad bias = e.bias ? at.in_row().load(e.bias) : Quad{};
    // The loads are under way while the mask is drawn.
    const Quad multiplier = e.random || e.saved_mask ? dropout(e, at) : Quad::all(1);
    if (e.bias) y = y + bias;
    Quad slope;
    y = activate(e.activation, y, slope);
    y = y * multiplier;
    if (e.factor) y = y * factor;
    if (e.slope) at.store(slope * multiplier, e.slope);
    y = y * e.scale;
    at.store(e.addend ? y + addend * e.addend_scale : y, a.y);
  });
}

template <bool kWhole>
__global__ void gate(const __grid_constant__ Gate a) {
  const Finishing& e = a.epilogue;
  for_items(a.rows * quads_in(a.columns), [&](int64_t i) {
    const Division split = divide(i, quads_in(a.columns));
    const int64_t column = 4 * split.remainder;
    const auto place = [&](int64_t row) {
      return Place<kWhole>{row * a.columns + column, column,
                           static_cast<int>(std::min<int64_t>(4, a.columns - column))};
    };
    const auto active = place(2 * split.quotient + a.gate_is_first);
    const auto gating = place(2 * split.quotient + !a.gate_is_first);
    const Quad z = active.load(a.z);
    const Quad g = gating.load(a.z);
    const Quad multiplier = e.random ? dropout(e, place(split.quotient)) : Quad::all(1);
    Quad slope;
    const Quad y = activate(e.activation, z, slope) * multiplier;
    place(split.quotient).store(y * g, a.hidden);
    if (!e.slope) return;
    active.store(slope * multiplier * g, e.slope);
    gating.store(y, e.slope);
  });
}

__global__ void activation_grad(const __grid_constant__ ActivationGrad a) {
  for_quads(a.count, [&](auto at) {
    const Quad x = at.load(a.x);
    const Quad dy = at.load(a.dy);
    Quad slope;
    activate(a.activation, x, slope);
    at.store(dy * slope, a.dx);
  });
}

__global__ void sgd(const __grid_constant__ Sgd a) {
  const float rate = *a.rate;
  const bool skips = a.fault->site != 0 || (a.applies && !*a.applies);
  for_quads(a.count, [&](auto at) {
    const Quad w = at.load(a.w);
    const Quad g = at.load(a.g);
    at.store(skips ? w : w - g * rate, a.next);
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
template <Op kOp>
__global__ void map(const __grid_constant__ Map a) {
  const Op op = kOp == Op::where ? a.op : kOp;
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
  start_items(stream, args.columns % 4 == 0 ? gate<true> : gate<false>,
              args.rows * quads_in(args.columns), args);
}

void launch(Stream stream, Finish args) {
  if (!args.epilogue.bias) {
    args.columns *= args.rows;
    args.rows = 1;
  }
  start_items(stream, finish, args.rows * quads_in(args.columns), args);
}

void launch(Stream stream, const ActivationGrad& args) {
  start_items(stream, activation_grad, quads_in(args.count), args);
}

void launch(Stream stream, const Sgd& args) {
  start_items(stream, sgd, quads_in(args.count), args);
}

void launch(Stream stream, const AdamW& args) {
  start_items(stream, adamw, quads_in(args.count), args);
}

void launch(Stream stream, const Map& args) {
  auto* kernel = map<Op::where>;
  if (args.op == Op::copy) kernel = map<Op::copy>;
  if (args.op == Op::add) kernel = map<Op::add>;
  if (args.op == Op::mul) kernel = map<Op::mul>;
  start_items(stream, kernel, args.rows.count * quads_in(args.columns), args);
}

}  // namespace solder::cuda
