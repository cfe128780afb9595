// The arguments of the attention kernels, and of rotary positions.
#pragma once

#include <algorithm>

#include "kernels.h"
#include "solder/ir/mask_cover.h"

namespace solder::cuda {

/// What computes the products. Tensor cores take 16-bit rows that start on 16-byte boundaries.
enum class Cores : uint8_t { plain, mma, wgmma };

/// A matrix for each batch item and head, whose rows are dense.
struct Heads {
  Target x;
  int64_t first = 0, batch = 0, head = 0, row = 0;

  constexpr int64_t at(int64_t item, int64_t index, int64_t line) const {
    return first + item * batch + index * head + line * row;
  }
};

/// An array that broadcasts over batch, heads, rows and columns.
struct Broadcast {
  static constexpr int64_t kLongestStride = 1 << 24;  ///< Then offsets within a tile fit an int.

  Source x;
  int64_t batch = 0, head = 0;
  int row = 0, column = 0;

  constexpr int64_t at(int64_t item, int64_t index, int64_t i, int64_t j) const {
    return item * batch + index * head + i * row + j * column;
  }
};

struct Masks {
  Broadcast biases[2], keep;
  float fill = 0;
  bool fills_last = false;

  constexpr bool exist() const { return biases[0].x || biases[1].x || keep.x; }
};

constexpr int tiles_in(int length) { return (length + kCoverTile - 1) / kCoverTile; }

/// Finds the `Cover` of each tile of masks of those sizes.
struct FindCovers {
  Masks masks;
  float* tops;  ///< Scratch memory, for each row.
  Cover* covers;
  int batch, heads, rows, columns;
};
void launch(Stream stream, const FindCovers& args);

/// What the backward pass needs of one query.
struct alignas(16) QueryLine {
  float top, log2_sum;  ///< Apart, since their sum rounds to `top` under a mask of -3.4e38.
  float delta;          ///< dy·y
};

struct TiledAttention {
  /// Each direction's kernels differ in the tiles that a block holds, and those that stream past.
  enum class Part : uint8_t { forward, queries, keys, bias };
  /// After each streamed tile: the `QueryLine`s and dropout bits of its queries.
  static constexpr int kLinesBytes = 2048;

  Heads q, k, v, y, dy, dq, dk, dv;
  Masks masks;
  Broadcast covers;  ///< By tile. With none, each tile that has a mask is mixed.
  DropoutRule dropout;
  const RandomState* random = nullptr;  ///< Null without dropout.
  uint64_t* kept = nullptr;  ///< Scratch: a bit a score, [batch, heads, key tiles, padded queries].
  float* statistics = nullptr;  ///< May be null going forward. [batch, heads, queries, 2].
  QueryLine* lines = nullptr;   ///< Scratch, going backward: [batch, heads, padded queries].
  /// Scratch, if the keys are split: [splits, batch, heads, queries, value_size + 2].
  float* partial = nullptr;
  /// For `Part::bias`: [bias_batch, bias_heads, queries, keys], where either of the two may be 1.
  Heads dbias;
  int bias_batch = 1, bias_heads = 1;

  int batch = 0, heads = 0, kv_heads = 0, queries = 0, keys = 0, size = 0, value_size = 0;
  int splits = 1;
  int stages = 1;  ///< With 2, the next tile arrives while this one is worked on.
  float scale = 1;
  DType score_type = DType::float32;
  bool guards_nan = false;
  Cores cores = Cores::plain;

  constexpr int64_t rows() const { return int64_t{batch} * heads * queries; }
  constexpr int64_t padded_rows() const {
    return int64_t{batch} * heads * tiles_in(queries) * kCoverTile;
  }

  /// A panel is 64 columns of a tile. A block computes so many of each result.
  constexpr int result_panels() const { return std::max(size, value_size) > kCoverTile ? 2 : 1; }
  /// Into how many blocks' worth a result of that size is cut.
  constexpr int groups_in(int columns) const {
    return (tiles_in(columns) + result_panels() - 1) / result_panels();
  }
  constexpr int panel_bytes() const {
    return kCoverTile * kCoverTile * (cores == Cores::plain ? 4 : 2);
  }
  constexpr int held_bytes(Part part) const {
    if (cores == Cores::plain) return 0;
    return panel_bytes() * (tiles_in(size) + (part == Part::forward ? 0 : tiles_in(value_size)));
  }
  constexpr int stage_bytes(Part part) const {
    return kLinesBytes +
           panel_bytes() *
               (tiles_in(size) + (part == Part::forward ? result_panels() : tiles_in(value_size)));
  }
  constexpr int shared_bytes(Part part) const {
    return 1024 + held_bytes(part) + stages * stage_bytes(part);
  }

  constexpr int64_t blocks(Part part) const {
    switch (part) {
      case Part::forward: return padded_rows() / kCoverTile * groups_in(value_size) * splits;
      case Part::queries: return padded_rows() / kCoverTile * groups_in(size);
      case Part::keys:
        return int64_t{batch} * kv_heads * tiles_in(keys) * groups_in(std::max(size, value_size)) *
               result_panels();
      default: return int64_t{bias_batch} * bias_heads * tiles_in(queries) * tiles_in(keys);
    }
  }
};
/// `Part::forward` and `Part::queries` each begin by drawing the dropout mask. `Part::queries` also
/// leaves the lines that the other two need.
void launch(Stream stream, const TiledAttention& args, TiledAttention::Part part);
void launch_on_mma(Stream stream, const TiledAttention& args, TiledAttention::Part part);
void launch_on_wgmma(Stream stream, const TiledAttention& args, TiledAttention::Part part);

/// The bytes and flops count every tile, since only the masks' values tell which are skipped.
Launch cost_of(const TiledAttention& args, TiledAttention::Part part);
Launch cost_of(const FindCovers& args);

}  // namespace solder::cuda
