// Kernels that move elements of any type, and the gradient of a gather.
#include <utility>

#include "quad.cuh"

namespace solder::cuda {
namespace {

/// Calls `body` with a value of a type that is `bytes` wide.
template <class Body>
void with_unit(int bytes, Body body) {
  switch (bytes) {
    case 1: return body(uint8_t{});
    case 2: return body(uint16_t{});
    case 4: return body(uint32_t{});
    case 8: return body(uint64_t{});
    default: return body(uint4{});
  }
}

template <class Unit>
__global__ void copy(const __grid_constant__ Copy a) {
  for_items(a.walk.count, [&](int64_t i) {
    const Offsets<2> at(a.walk, i);
    static_cast<Unit*>(a.y)[at.of[1]] = static_cast<const Unit*>(a.x)[at.of[0]];
  });
}

/// Matrices whose rows are dense in `x`, and whose columns are in `y`.
struct Transpose {
  static constexpr int kTile = 64;

  const void* x;
  void* y;
  Walk<2> matrices;
  int64_t rows, columns, x_row_stride, y_column_stride;

  constexpr int64_t tiles() const {
    return matrices.count * ceil_div(rows, kTile) * ceil_div(columns, kTile);
  }
};

/// Through shared memory, so that a warp both reads and writes adjacent elements.
template <class Unit>
__global__ void transpose(const __grid_constant__ Transpose a) {
  constexpr int kTile = Transpose::kTile;
  constexpr int kLines = kThreads / kTile;
  constexpr int kEach = kTile / kLines;
  // The padding spreads a column over all banks.
  __shared__ Unit tile[kTile][kTile + 4 / sizeof(Unit)];
  const int along = static_cast<int>(threadIdx.x % kTile);
  const int line = static_cast<int>(threadIdx.x / kTile);
  for (int64_t item = blockIdx.x; item < a.tiles(); item += gridDim.x) {
    const Division across = divide(item, ceil_div(a.columns, kTile));
    const Division down = divide(across.quotient, ceil_div(a.rows, kTile));
    const Offsets<2> first(a.matrices, down.quotient);
    const int64_t top = down.remainder * kTile;
    const int64_t left = across.remainder * kTile;
    const auto height = static_cast<int>(std::min<int64_t>(+kTile, a.rows - top));
    const auto width = static_cast<int>(std::min<int64_t>(+kTile, a.columns - left));
    const auto* x = static_cast<const Unit*>(a.x) + first.of[0] + top * a.x_row_stride + left;
    auto* y = static_cast<Unit*>(a.y) + first.of[1] + left * a.y_column_stride + top;
    Unit held[kEach] = {};
    unrolled<kEach>([&](int k) {
      const int i = line + k * kLines;
      if (i < height && along < width) held[k] = x[i * a.x_row_stride + along];
    });
    unrolled<kEach>([&](int k) { tile[line + k * kLines][along] = held[k]; });
    __syncthreads();
    unrolled<kEach>([&](int k) {
      const int i = line + k * kLines;
      if (i < width && along < height) y[i * a.y_column_stride + along] = tile[along][i];
    });
    __syncthreads();
  }
}

/// Returns false if the copy is no transposition of matrices that fill much of a tile's side.
bool start_transpose(Stream stream, const Copy& args) {
  const Walk<2>& walk = args.walk;
  const int last = walk.rank - 1;
  if ((args.unit != 2 && args.unit != 4) || last < 1 || walk.strides[1][last] != 1) return false;
  const auto dense = std::find(walk.strides[0], walk.strides[0] + last, 1) - walk.strides[0];
  if (dense == last || std::min(walk.sizes[dense], walk.sizes[last]) < kWarp / 2) return false;
  Transpose t{args.x, args.y, walk};
  t.rows = std::exchange(t.matrices.sizes[last], 1);
  t.columns = std::exchange(t.matrices.sizes[dense], 1);
  t.matrices.count /= t.rows * t.columns;
  t.x_row_stride = walk.strides[0][last];
  t.y_column_stride = walk.strides[1][dense];
  start(stream, args.unit == 2 ? transpose<uint16_t> : transpose<uint32_t>, t.tiles(), kThreads, t,
        cost_of(args));
  return true;
}

template <class Unit>
__global__ void gather(const __grid_constant__ Gather a) {
  for_items(a.walk.count, [&](int64_t i) {
    const Offsets<2> at(a.walk, i);
    int64_t from = at.of[0];
#pragma unroll 1
    for (int d = 0; d < a.depth; ++d)
      from += index_at(a.indices, at.of[1] + d, a.sizes[d]) * a.strides[d];
    static_cast<Unit*>(a.y)[i] = static_cast<const Unit*>(a.x)[from];
  });
}

constexpr int64_t gather_grad_threads(const GatherGrad& a) {
  return a.outer * a.picks * ceil_div(quads_in(a.inner), kWarp) * kWarp;
}

/// A warp takes some columns of one pick. If no earlier pick has its index, it sums all that do.
__global__ void gather_grad(const __grid_constant__ GatherGrad a) {
  const int64_t lane = threadIdx.x % kWarp;
  for_items(gather_grad_threads(a), [&](int64_t thread) {
    const Division tile = divide(thread / kWarp, ceil_div(quads_in(a.inner), kWarp));
    const Division pick = divide(tile.quotient, a.picks);
    const int64_t column = 4 * (tile.remainder * kWarp + lane);
    const auto in_row = [&](int64_t row, auto body) {
      if (column < a.inner) at_quad(row * a.inner, column, a.inner, body);
    };
    const int64_t index = index_at(a.indices, pick.remainder, a.length);
    Quad total{};
    for (int64_t first = 0; first < a.picks; first += kWarp) {
      const bool is_same =
          first + lane < a.picks && index_at(a.indices, first + lane, a.length) == index;
      for (unsigned same = __ballot_sync(kWholeWarp, is_same); same != 0; same &= same - 1) {
        const int64_t other = first + __ffs(static_cast<int>(same)) - 1;
        if (other < pick.remainder) return;
        in_row(pick.quotient * a.picks + other, [&](auto at) { total = total + at.load(a.dy); });
      }
    }
    in_row(pick.quotient * a.length + index, [&](auto at) { at.store(total, a.dx); });
  });
}

}  // namespace

void launch(Stream stream, const Copy& args) {
  if (start_transpose(stream, args)) return;
  with_unit(args.unit,
            [&]<class Unit>(Unit) { start_items(stream, copy<Unit>, args.walk.count, args); });
}

void launch(Stream stream, const Gather& args) {
  with_unit(args.unit,
            [&]<class Unit>(Unit) { start_items(stream, gather<Unit>, args.walk.count, args); });
}

void launch(Stream stream, const GatherGrad& args) {
  start_items(stream, gather_grad, gather_grad_threads(args), args);
}

}  // namespace solder::cuda
