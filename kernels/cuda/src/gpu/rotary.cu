// Rotary positions. A thread turns one pair.
#include "attention.h"
#include "reals.cuh"

namespace solder::cuda {
namespace {

constexpr int64_t pairs_in(const Rotate& a) { return a.batch * a.heads * a.rows * a.size / 2; }

__global__ void rotate(const __grid_constant__ Rotate a) {
  for_items(pairs_in(a), [&](int64_t i) {
    const Division pair = divide(i, a.size / 2);
    const Division row = divide(pair.quotient, a.rows);
    const Division head = divide(row.quotient, a.heads);
    const int64_t first = a.is_interleaved ? 2 * pair.remainder : pair.remainder;
    const int64_t second = first + (a.is_interleaved ? 1 : a.size / 2);
    const auto start_of = [&](const Heads& x) {
      return x.at(head.quotient, head.remainder, row.remainder);
    };
    const auto table = [&](const Broadcast& x, int64_t column) {
      return get(x.x, x.at(head.quotient, head.remainder, row.remainder, column));
    };
    const float p = get(a.x.x, start_of(a.x) + first);
    const float q = get(a.x.x, start_of(a.x) + second);
    // The gradient turns the other way, and each element takes the other's sine.
    const float from_second = a.is_backward ? table(a.sin, second) : -table(a.sin, first);
    const float from_first = a.is_backward ? -table(a.sin, first) : table(a.sin, second);
    put(a.y.x, start_of(a.y) + first, p * table(a.cos, first) + q * from_second);
    put(a.y.x, start_of(a.y) + second, q * table(a.cos, second) + p * from_first);
  });
}

}  // namespace

void launch(Stream stream, const Rotate& args) {
  start_items(stream, rotate, pairs_in(args), args);
}

}  // namespace solder::cuda
