// An element-wise op that is in no region.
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

/// The quad of a row that starts at element `first`, in the columns of `at`.
template <bool kWhole>
__device__ __forceinline__ Quad operand_at(Place<kWhole> at, Source x, int64_t first,
                                           bool repeats) {
  if (repeats) return Quad::all(get(x, first));
  return first % 4 == 0 ? Place<kWhole>{first + at.column, at.column, at.count}.load(x)
                        : Place<false>{first + at.column, at.column, at.count}.load(x);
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

}  // namespace

void launch(Stream stream, const Map& args) {
  auto* kernel = map<Scalar::where>;
  if (args.op == Scalar::copy) kernel = map<Scalar::copy>;
  if (args.op == Scalar::add) kernel = map<Scalar::add>;
  if (args.op == Scalar::mul) kernel = map<Scalar::mul>;
  start_items(stream, kernel, args.rows.count * quads_in(args.columns), args);
}

}  // namespace solder::cuda
