// Tiled attention, forward and backward. A block holds one tile of queries or of keys, and the
// tiles of the other that are not hidden stream past it. Each result has one writer, so there are
// no atomics. `Products` is the only part that depends on the cores:
//
//   fetch(panel, tile, index)               brings 64 columns of a tile into shared memory
//   hold(panels, tile)                      the same for all of a left operand, if it needs that
//   publish()                               follows the wait for those
//   times_transposed(c, tile, held, right)  c += tile · rightᵀ
//   accumulate(c, left, panels, depth)      each c[p] += left · panels[p]
#pragma once

#include "scores.cuh"

namespace solder::cuda::tiled {

using Part = TiledAttention::Part;

/// Takes a block's number apart, the fastest digit first.
struct Digits {
  int64_t rest;

  __device__ __forceinline__ int take(int count) {
    const Division split = divide(rest, count);
    rest = split.quotient;
    return static_cast<int>(split.remainder);
  }
};

/// The operands at one spot of the scores.
struct Operands {
  const TiledAttention& a;
  Spot at;

  __device__ __forceinline__ Tile by_query(const Heads& x, int columns) const {
    return {x.x, x.at(at.item, at.head, at.query), x.row, a.queries - at.query, columns};
  }
  __device__ __forceinline__ Tile by_key(const Heads& x, int columns) const {
    return {x.x, x.at(at.item, at.head / (a.heads / a.kv_heads), at.key), x.row, a.keys - at.key,
            columns};
  }
  __device__ __forceinline__ Tile q() const { return by_query(a.q, a.size); }
  __device__ __forceinline__ Tile dy() const { return by_query(a.dy, a.value_size); }
  __device__ __forceinline__ Tile k() const { return by_key(a.k, a.size); }
  __device__ __forceinline__ Tile v() const { return by_key(a.v, a.value_size); }
};

/// A block's shared memory. What it holds, and each stage, has panels that are `size` wide and then
/// panels that are `value_size` wide.
template <class Products>
struct Room {
  const TiledAttention& a;
  Part part;
  uint32_t held = (ptx::dynamic_shared() + 1023) & ~1023U;

  __device__ __forceinline__ uint32_t stage(int index) const {
    return held + a.held_bytes(part) + index * a.stage_bytes(part);
  }
  __device__ __forceinline__ uint32_t second(uint32_t first) const {
    return first + tiles_in(a.size) * Products::kPanelBytes;
  }
  __device__ __forceinline__ uint32_t lines(uint32_t stage) const {
    return stage + a.stage_bytes(part) - TiledAttention::kLinesBytes;
  }

  __device__ __forceinline__ void hold(const Tile& first, const Tile& other) const {
    Products::hold(held, first);
    Products::hold(second(held), other);
  }
  static __device__ __forceinline__ void fetch(uint32_t panels, const Tile& from) {
#pragma unroll 1
    for (int p = 0; p < tiles_in(from.columns); ++p)
      Products::fetch(panels + p * Products::kPanelBytes, from, p);
  }

  /// All that was fetched is there, and nobody reads what came before it any more.
  static __device__ __forceinline__ void settle() {
    ptx::wait_for_copies();
    Products::publish();
    __syncthreads();
  }

  /// Calls `fetch` and then `work`, with a spot and its stage, for each step that is not hidden.
  template <class SpotOf, class Fetch, class Work>
  __device__ __forceinline__ void stream(int begin, int end, SpotOf spot_of, Fetch fetch,
                                         Work work) const {
    const auto next_from = [&](int step) {
      for (; a.covers.x && step < end; step += kWarp) {
        const int mine = step + lane_in_warp();
        const unsigned seen =
            __ballot_sync(kWholeWarp, mine < end && cover_at(a, spot_of(mine)) != Cover::hidden);
        if (seen != 0) return step + __ffs(static_cast<int>(seen)) - 1;
      }
      return step;
    };
    // The first round only fetches.
    int turn = 0;
#pragma unroll 1
    for (int step = begin - 1; step < end;) {
      const int next = next_from(step + 1);
      const int next_turn = a.stages - 1 - turn;
      const bool is_working = step >= begin;
#pragma unroll 1
      for (int phase = 0; phase < 2; ++phase) {
        if (phase == 2 - a.stages && next < end) {
          if (a.stages == 1) settle();
          fetch(spot_of(next), stage(next_turn));
        }
        if (phase == 0 && is_working) work(spot_of(step), stage(turn));
      }
      settle();
      step = next;
      turn = next_turn;
    }
  }

  /// c[p] += left · the panel at `panels` that goes with result panel `first + p`. Beyond the last
  /// one that is the last again, and is not stored.
  template <int kOut>
  static __device__ __forceinline__ void accumulate(Sums (&c)[kOut], const Sums& left,
                                                    uint32_t panels, int first, int columns,
                                                    int depth) {
    uint32_t right[kOut];
    unrolled<kOut>([&](int p) {
      right[p] = panels + std::min(first + p, tiles_in(columns) - 1) * Products::kPanelBytes;
    });
    Products::accumulate(c, left, right, depth);
  }
};

template <int kOut>
__device__ __forceinline__ void store_scaled(const Tile& to, int first, const Sums (&x)[kOut],
                                             float factor) {
  unrolled<kOut>([&](int p) { to.store(first + p, [&](int i) { return x[p][i] * factor; }); });
}

/// A softmax that takes its keys a tile at a time.
struct RunningSoftmax {
  float top[2] = {-INFINITY, -INFINITY};
  float sum[2] = {};  ///< Of this thread's columns.

  /// Turns scores into powers, and shrinks the sums so far to match.
  template <int kOut>
  __device__ __forceinline__ void add(Sums& s, Sums (&y)[kOut]) {
    float most[2] = {top[0], top[1]};
    each_held([&](int i) { most[half_of(i)] = std::fmax(most[half_of(i)], s[i]); });
    float shrink[2];
    unrolled<2>([&](int r) {
      most[r] = along_row(most[r], [](float p, float q) { return std::fmax(p, q); });
      shrink[r] = power_below(most[r], top[r]);
      top[r] = most[r];
      sum[r] *= shrink[r];
    });
    each_held([&](int i) {
      s[i] = power_below(top[half_of(i)], s[i]);
      sum[half_of(i)] += s[i];
      unrolled<kOut>([&](int p) { y[p][i] *= shrink[half_of(i)]; });
    });
  }
};

template <int kOut>
__device__ __forceinline__ void finish_rows(const TiledAttention& a, Spot at, int split, int first,
                                            RunningSoftmax softmax, const Sums (&y)[kOut]) {
  unrolled<2>([&](int r) { softmax.sum[r] = sum_along_row(softmax.sum[r]); });
  const RowTotal totals[2] = {{a, softmax.top[0], softmax.sum[0]},
                              {a, softmax.top[1], softmax.sum[1]}};
  Tile to = Operands{a, at}.by_query(a.y, a.value_size);
  if (a.partial) {
    to.x = {a.partial, DType::float32};
    to.stride = a.value_size + 2;
    to.first = (split * a.rows() + row_index(a, at)) * to.stride;
  }
  unrolled<kOut>([&](int p) {
    to.store(first + p,
             [&](int i) { return a.partial ? y[p][i] : totals[half_of(i)].result(y[p][i]); });
  });
  unrolled<2>([&](int r) {
    const int row = row_of(2 * r);
    if (first != 0 || column_of(0) != 0 || row >= to.rows) return;
    if (!a.partial) return totals[r].save(a, row_index(a, at) + row);
    float* end = a.partial + to.first + row * to.stride + a.value_size;
    end[0] = softmax.top[r];
    end[1] = softmax.sum[r];
  });
}

/// The tile of queries that a block's number stands for. Under a causal mask the last take longest,
/// so they come first.
__device__ __forceinline__ Spot queries_of(const TiledAttention& a, Digits digits) {
  const int head = digits.take(a.heads);
  const int item = digits.take(a.batch);
  return {item, head, (tiles_in(a.queries) - 1 - static_cast<int>(digits.rest)) * kSide, 0};
}

template <class Products, int kOut>
__global__ void __launch_bounds__(kTeam, kOut == 1 ? 3 : 2)
    forward(const __grid_constant__ TiledAttention a) {
  const Room<Products> room{a, Part::forward};
  for (int64_t block = blockIdx.x; block < a.blocks(Part::forward); block += gridDim.x) {
    Digits digits{block};
    const int first = kOut * digits.take(a.groups_in(a.value_size));
    const int split = digits.take(a.splits);
    const Spot own = queries_of(a, digits);
    const Tile q = Operands{a, own}.q();
    Products::hold(room.held, q);
    Sums y[kOut] = {};
    RunningSoftmax softmax;
    const auto border = [&](int i) {
      return static_cast<int>(int64_t{tiles_in(a.keys)} * i / a.splits);
    };
    room.stream(
        border(split), border(split + 1),
        [&](int step) { return Spot{own.item, own.head, own.query, step * kSide}; },
        [&](Spot at, uint32_t stage) {
          room.fetch(stage, Operands{a, at}.k());
          unrolled<kOut>([&](int p) {
            Products::fetch(room.second(stage) + p * Products::kPanelBytes, Operands{a, at}.v(),
                            first + p);
          });
        },
        [&](Spot at, uint32_t stage) {
          const Flags kept = survivors(a, at);
          Sums s = {};
          Products::times_transposed(s, q, room.held, stage);
          to_scores<false>(s, a, at);
          softmax.add(s, y);
          if (a.random) each_held([&](int i) { s[i] = kept[i] ? s[i] : 0; });
          room.accumulate(y, s, room.second(stage), 0, kOut * kSide, a.keys - at.key);
        });
    finish_rows(a, own, split, first, softmax, y);
  }
}

/// The gradient of a tile's scores, whose rows are queries. Returns those that came from products.
template <class Products>
__device__ __forceinline__ Flags score_gradient(Sums& ds, const Room<Products>& room, Spot at,
                                                uint32_t stage, const QueryLine (&lines)[2]) {
  const TiledAttention& a = room.a;
  const Flags kept = survivors(a, at);
  Products::times_transposed(ds, Operands{a, at}.q(), room.held, stage);
  const Flags counts = to_scores<false>(ds, a, at);
  Sums dp = {};
  Products::times_transposed(dp, Operands{a, at}.dy(), room.second(room.held), room.second(stage));
  const auto scale = static_cast<float>(a.dropout.scale);
  each_held([&](int i) {
    const QueryLine& line = lines[half_of(i)];
    ds[i] = weight_of(ds[i], line) * std::fma(dp[i], kept[i] ? scale : 0, -line.delta);
  });
  return counts;
}

__device__ __forceinline__ void keep_only(Flags flags, Sums& x) {
  if (flags.bits != ~0U) each_held([&](int i) { x[i] = flags[i] ? x[i] : 0; });
}

/// A query that only pads the tile gets weights of 0.
__device__ __forceinline__ QueryLine line_of(const TiledAttention& a, Spot at, int row) {
  const Operands x{a, at};
  float delta = 0;
#pragma unroll 1
  for (int column = lane_in_warp() % 4 * 4; column < a.value_size; column += 16)
    delta += (x.dy().quad(row, column) * x.by_query(a.y, a.value_size).quad(row, column)).sum();
  delta = sum_along_row(delta);
  if (at.query + row >= a.queries) return {INFINITY, 0, 0};
  const float* saved = a.statistics + 2 * (row_index(a, at) + row);
  return {saved[0], saved[1] * kToBase2, delta};
}

template <class Products, int kOut>
__global__ void __launch_bounds__(kTeam, 2)
    backward_queries(const __grid_constant__ TiledAttention a) {
  const Room<Products> room{a, Part::queries};
  for (int64_t block = blockIdx.x; block < a.blocks(Part::queries); block += gridDim.x) {
    Digits digits{block};
    const int first = kOut * digits.take(a.groups_in(a.size));
    const Operands own{a, queries_of(a, digits)};
    room.hold(own.q(), own.dy());
    const QueryLine lines[2] = {line_of(a, own.at, row_of(0)), line_of(a, own.at, row_of(2))};
    if (first == 0 && column_of(0) == 0)
      unrolled<2>([&](int r) { a.lines[padded_row(a, own.at) + row_of(2 * r)] = lines[r]; });
    Sums dq[kOut] = {};
    room.stream(
        0, tiles_in(a.keys),
        [&](int step) { return Spot{own.at.item, own.at.head, own.at.query, step * kSide}; },
        [&](Spot at, uint32_t stage) {
          room.fetch(stage, Operands{a, at}.k());
          room.fetch(room.second(stage), Operands{a, at}.v());
        },
        [&](Spot at, uint32_t stage) {
          Sums ds = {};
          keep_only(score_gradient(ds, room, at, stage, lines), ds);
          room.accumulate(dq, ds, stage, first, a.size, a.keys - at.key);
        });
    store_scaled(own.by_query(a.dq, a.size), first, dq, a.scale);
  }
}

/// Here the rows of the scores are keys. The heads that share those take turns. The registers hold
/// two panels of results, so where heads are wider than one, dk and dv each get blocks of their
/// own.
template <class Products, int kOut>
__global__ void __launch_bounds__(kTeam, 2)
    backward_keys(const __grid_constant__ TiledAttention a) {
  constexpr int kKeptAfter = kSide * sizeof(QueryLine);
  const Room<Products> room{a, Part::keys};
  const int group = a.heads / a.kv_heads;
  for (int64_t block = blockIdx.x; block < a.blocks(Part::keys); block += gridDim.x) {
    Digits digits{block};
    const int first = kOut * digits.take(a.groups_in(std::max(a.size, a.value_size)));
    const int job = digits.take(kOut);
    const bool gives_dv = job == 0;
    const bool gives_dk = job == kOut - 1;
    const int head = group * digits.take(a.kv_heads);
    const int item = digits.take(a.batch);
    const Operands own{a, {item, head, 0, static_cast<int>(digits.rest) * kSide}};
    room.hold(own.k(), own.v());
    Sums results[2 / kOut][kOut] = {};
    auto& dv = results[0];
    auto& dk = results[2 / kOut - 1];
    const auto fetch = [&](Spot at, uint32_t stage) {
      room.fetch(stage, Operands{a, at}.q());
      room.fetch(room.second(stage), Operands{a, at}.dy());
      const int i = static_cast<int>(threadIdx.x);
      if (i < kSide) {
        ptx::copy_async(room.lines(stage) + 16 * i, a.lines + padded_row(a, at) + i, true);
      } else if (a.random && i < kSide + kSide / 2) {
        ptx::copy_async(room.lines(stage) + 16 * i, kept_at(a, at) + ptrdiff_t{2} * (i - kSide),
                        true);
      }
    };
    const auto work = [&](Spot at, uint32_t stage) {
      const auto line = [lines = room.lines(stage)](int i) -> const QueryLine& {
        return ptx::shared_at<QueryLine>(lines + sizeof(QueryLine) * column_of(i));
      };
      Sums weights = {};
      Products::times_transposed(weights, own.k(), room.held, stage);
      const Flags counts = to_scores<true>(weights, a, at);
      each_held([&](int i) { weights[i] = weight_of(weights[i], line(i)); });
      Flags kept;
      if (a.random) {
        kept = Flags::of([words = room.lines(stage) + kKeptAfter + row_of(0) / 32 * 4](int i) {
          return ptx::shared_at<uint32_t>(words + 8 * column_of(i)) >> row_of(i) % 32 & 1;
        });
      }
      Sums x;
      if (gives_dv) {
        each_held([&](int i) {
          x[i] = kept[i] && !(a.guards_nan && std::isnan(weights[i])) ? weights[i] : 0;
        });
        room.accumulate(dv, x, room.second(stage), first, a.value_size, a.queries - at.query);
      }
      if (!gives_dk) return;
      each_held([&](int i) { x[i] = 0; });
      Products::times_transposed(x, own.v(), room.second(room.held), room.second(stage));
      const auto scale = static_cast<float>(a.dropout.scale);
      each_held(
          [&](int i) { x[i] = weights[i] * std::fma(x[i], kept[i] ? scale : 0, -line(i).delta); });
      keep_only(counts, x);
      room.accumulate(dk, x, stage, first, a.size, a.queries - at.query);
    };
    room.stream(
        0, group * tiles_in(a.queries),
        [&](int step) { return Spot{item, head + step % group, step / group * kSide, own.at.key}; },
        fetch, work);
    if (gives_dk) store_scaled(own.by_key(a.dk, a.size), first, dk, a.scale);
    if (gives_dv)
      store_scaled(own.by_key(a.dv, a.value_size), first, dv, static_cast<float>(a.dropout.scale));
  }
}

/// A block sums one tile of the scores' gradient over the items and heads that share a bias.
template <class Products>
__global__ void __launch_bounds__(kTeam, 2)
    backward_bias(const __grid_constant__ TiledAttention a) {
  const Room<Products> room{a, Part::bias};
  for (int64_t block = blockIdx.x; block < a.blocks(Part::bias); block += gridDim.x) {
    Digits digits{block};
    const int key_tile = digits.take(tiles_in(a.keys));
    const int query = kSide * digits.take(tiles_in(a.queries));
    const int head = digits.take(a.bias_heads);
    const Spot own{static_cast<int>(digits.rest), head, query, key_tile * kSide};
    Sums total = {};
    for (Spot at = own; at.item < a.batch; at.item += a.bias_batch) {
      for (at.head = head; at.head < a.heads; at.head += a.bias_heads) {
        if (cover_at(a, at) == Cover::hidden) continue;
        const Operands x{a, at};
        room.hold(x.q(), x.dy());
        room.fetch(room.stage(0), x.k());
        room.fetch(room.second(room.stage(0)), x.v());
        room.settle();
        const QueryLine* all = a.lines + padded_row(a, at);
        const QueryLine lines[2] = {all[row_of(0)], all[row_of(2)]};
        Sums ds = {};
        const Flags counts = score_gradient(ds, room, at, room.stage(0), lines);
        if (a.masks.fills_last) keep_only(counts, ds);
        each_held([&](int i) { total[i] += ds[i]; });
        room.settle();
      }
    }
    Operands{a, own}.by_query(a.dbias, a.keys).store(key_tile, [&](int i) { return total[i]; });
  }
}

template <class Products, int kOut>
auto kernel_for(Part part) {
  switch (part) {
    case Part::forward: return forward<Products, kOut>;
    case Part::queries: return backward_queries<Products, kOut>;
    case Part::keys: return backward_keys<Products, kOut>;
    default: return backward_bias<Products>;
  }
}

template <class Products>
void start_part(Stream stream, const TiledAttention& a, Part part) {
  start(stream,
        a.result_panels() == 1 ? kernel_for<Products, 1>(part) : kernel_for<Products, 2>(part),
        a.blocks(part), kTeam, a, cost_of(a, part), a.shared_bytes(part));
}

}  // namespace solder::cuda::tiled
