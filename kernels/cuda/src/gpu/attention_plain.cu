// Attention in float32 arithmetic, for any type and head size. And what goes around the tiled
// kernels on any cores: drawing the dropout mask, and joining keys that were split.
#include "attention.cuh"

namespace solder::cuda {
namespace {

struct PlainProducts {
  static constexpr int kPanelBytes = kSide * kSide * 4;

  static __device__ __forceinline__ void fetch(uint32_t panel, const Tile& from, int index) {
    const int chunk = static_cast<int>(threadIdx.x % 16);
#pragma unroll 2
    for (int row = static_cast<int>(threadIdx.x / 16); row < kSide; row += kTeam / 16)
      ptx::shared_at<Quad>(chunk_at<256>(panel, row, chunk)) =
          from.quad(row, index * kSide + 4 * chunk);
  }
  /// A left operand is read from device memory, whose cache keeps it.
  static __device__ __forceinline__ void hold(uint32_t /*panels*/, const Tile& /*from*/) {}
  static __device__ __forceinline__ void publish() {}

  static __device__ __forceinline__ void times_transposed(Sums& c, const Tile& left,
                                                          uint32_t /*held*/, uint32_t right) {
#pragma unroll 1
    for (int k = 0; k < left.columns; k += 4) {
      const Quad a[2] = {left.quad(row_of(0), k), left.quad(row_of(2), k)};
      unrolled<kHeld / 2>([&](int n) {
        const int i = n / 2 * 4 + n % 2;
        const Quad b = ptx::shared_at<Quad>(
            chunk_at<256>(right + k / kSide * kPanelBytes, column_of(i), k % kSide / 4));
        unrolled<8>([&](int j) {
          c[i + j / 4 * 2] = std::fma(a[j / 4][j % 4], b[j % 4], c[i + j / 4 * 2]);
        });
      });
    }
  }

  /// The four lanes that share two rows of `left` pass its columns round.
  template <int kOut>
  static __device__ __forceinline__ void accumulate(Sums (&c)[kOut], const Sums& left,
                                                    const uint32_t (&panels)[kOut], int depth) {
    unrolled<8>([&](int eighth) {
#pragma unroll 1
      for (int turn = 0; turn < (8 * eighth < depth ? 8 : 0); ++turn) {
        const int distance = turn / 2;
        const int k = (column_of(4 * eighth) ^ 2 * distance) + turn % 2;
        float a[2];
        unrolled<2>([&](int r) {
          const int i = 4 * eighth + 2 * r;
          a[r] = __shfl_xor_sync(kWholeWarp, turn % 2 == 0 ? left[i] : left[i + 1], distance);
        });
        unrolled<8 * kOut>([&](int n) {
          const int i = n % 8 * 4;
          const float2 b = ptx::shared_at<float2>(
              chunk_at<256>(panels[n / 8], k, column_of(i) / 4) + column_of(i) % 4 * 4);
          unrolled<4>([&](int j) {
            c[n / 8][i + j] = std::fma(a[j / 2], j % 2 == 0 ? b.x : b.y, c[n / 8][i + j]);
          });
        });
      }
    });
  }
};

/// A thread draws one query's bits for one tile of keys, as `DropoutRule::keeps` does.
__global__ void draw_masks(const __grid_constant__ TiledAttention a) {
  const RandomState state = *a.random;
  for_items(a.padded_rows() * tiles_in(a.keys), [&](int64_t word) {
    tiled::Digits digits{word};
    const int query = digits.take(tiles_in(a.queries) * kSide);
    const int head = digits.take(a.heads);
    const int item = digits.take(a.batch);
    const Spot at{item, head, query, static_cast<int>(digits.rest) * kSide};
    if (cover_at(a, at) == Cover::hidden) return;
    const uint64_t first = a.dropout.first + row_index(a, at) * a.keys + at.key;
    const int count = query < a.queries ? std::min(+kSide, a.keys - at.key) : 0;
    uint64_t bits = 0;
    for (int j = -static_cast<int>(first % 4); j < count; j += 4) {
      const Philox random = a.dropout.words(state, (first + j) / 4);
      uint64_t four = 0;
      unrolled<4>([&](int i) { four |= random.word[i] >= a.dropout.threshold ? 1U << i : 0; });
      bits |= j < 0 ? four >> -j : four << j;
    }
    a.kept[word] = bits;
  });
}

__global__ void join_splits(const __grid_constant__ TiledAttention a) {
  const int64_t apart = a.rows() * (a.value_size + 2);
  for_items(a.rows() * a.value_size, [&](int64_t i) {
    tiled::Digits digits{i};
    const int column = digits.take(a.value_size);
    const int64_t row = digits.rest;
    const float* first = a.partial + row * (a.value_size + 2);
    float top = -INFINITY;
    for (int split = 0; split < a.splits; ++split)
      top = std::fmax(top, first[split * apart + a.value_size]);
    float sum = 0;
    float weighted = 0;
    for (int split = 0; split < a.splits; ++split) {
      const float* part = first + split * apart;
      const float share = power_below(top, part[a.value_size]);
      sum = std::fma(share, part[a.value_size + 1], sum);
      weighted = std::fma(share, part[column], weighted);
    }
    const RowTotal total(a, top, sum);
    if (column == 0) total.save(a, row);
    const int query = digits.take(a.queries);
    const int head = digits.take(a.heads);
    put(a.y.x, a.y.at(digits.rest, head, query) + column, total.result(weighted));
  });
}

}  // namespace

void launch(Stream stream, const TiledAttention& a, TiledAttention::Part part) {
  using Part = TiledAttention::Part;
  if (a.random && (part == Part::forward || part == Part::queries)) {
    const int64_t words = a.padded_rows() * tiles_in(a.keys);
    start(stream, draw_masks, ceil_div(words, kThreads), kThreads, a,
          {"attention_dropout", 8 * words});
  }
  switch (a.cores) {
    case Cores::plain: tiled::start_part<PlainProducts>(stream, a, part); break;
    case Cores::mma: launch_on_mma(stream, a, part); break;
    case Cores::wgmma: launch_on_wgmma(stream, a, part); break;
  }
  if (!a.partial) return;
  const int64_t row_bytes = 4 * (a.splits * (a.value_size + 2) + (a.statistics ? 2 : 0)) +
                            a.value_size * bits(a.y.x.dtype) / 8;
  start(stream, join_splits, ceil_div(a.rows() * a.value_size, kThreads), kThreads, a,
        {"attention_join", a.rows() * row_bytes});
}

}  // namespace solder::cuda
