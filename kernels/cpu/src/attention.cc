// Attention, a head at a time. Only a few rows of the scores exist at once, and the backward pass
// computes them again. Keys that the masks hide at the end of those rows are left out.
#include <array>
#include <cmath>

#include "row_masks.h"

namespace solder::cpu {
namespace {

struct Matrix {
  const float* data;
  int64_t row_stride;
  int64_t column_stride = 1;
};

/// The right operand of products.
struct Packed {
  float* data;
  int64_t depth, columns;
};

/// What the two directions share.
class HeadKernel {
 protected:
  HeadKernel(const Machine& machine, KernelContext& context, const AttentionLayout& layout,
             bool takes_halves = false)
      : machine_(machine),
        vector_(*machine.vector),
        a_(layout),
        masks_(machine, context, layout),
        inputs_{layout.operand(context, Attention::q, 1),
                operand(context, Attention::k, takes_halves),
                operand(context, Attention::v, takes_halves)},
        random_(layout.settings.ratio != 0 ? context.random() : Buffer<const RandomState>()) {}

  HeadOperand operand(KernelContext& context, size_t which, bool takes_halves) const {
    const size_t slot = a_.first + a_.slots[which];
    if (takes_halves && is_half(context.narrowest(slot).dtype()))
      return {context.narrowest_input(slot), a_.dense[which]};
    return a_.operand(context, which, 1);
  }

  static int64_t padded(int64_t floats) { return (floats + 15) / 16 * 16; }
  int64_t packed_size(int64_t depth, int64_t columns) const {
    return padded(
        depth * ((columns + vector_.panel_width - 1) / vector_.panel_width * vector_.panel_width));
  }

  /// Of q, k or v. `head` is one of the queries'.
  Matrix input(size_t which, int64_t item, int64_t head, int64_t row = 0) const {
    const auto& [buffer, layout] = inputs_[which];
    return {buffer.get() + layout.at(item, own_head(which, head), row), layout.row};
  }
  int64_t own_head(size_t which, int64_t head) const {
    return which == Attention::q ? head : head / (a_.heads / a_.kv_heads);
  }

  /// Packs `x`, or its transpose, at `room`, which then moves past it.
  Packed pack(Matrix x, bool is_transposed, int64_t depth, int64_t columns, float*& room) const {
    vector_.pack_panels(x.data, x.row_stride, is_transposed, depth, columns, room);
    return {std::exchange(room, room + packed_size(depth, columns)), depth, columns};
  }

  struct Extent {
    int64_t rows, columns, depth;
  };
  /// c (+)= a · the first rows and columns of b.
  void multiply(Matrix a, Packed b, float* c, int64_t c_stride, Extent size,
                bool accumulate = false) const {
    const int64_t width = size.depth == b.depth ? size.columns : vector_.panel_width;
    for (int64_t row = 0; row < size.rows; row += kStripRows) {
      const float* strip = a.data + row * a.row_stride;
      for (int64_t column = 0; column < size.columns; column += width) {
        vector_.multiply({strip, a.row_stride, a.column_stride, b.data + column * b.depth,
                          c + row * c_stride + column, c_stride,
                          std::min(kStripRows, size.rows - row),
                          std::min(width, size.columns - column), size.depth, accumulate, strip});
      }
    }
  }

  /// Turns products into weights. Returns false if the guard makes zeros of them.
  bool weigh(ScoreRow row, int64_t count, float* s) const {
    masks_.apply(row, count, s);
    vector_.softmax(s, count, s);
    return !a_.settings.guards_nan || !std::isnan(*s);  // One is NaN only if all are.
  }

  void drop(ScoreRow row, int64_t count, float* x) const {
    const int64_t first = ((row.item * a_.heads + row.head) * a_.queries + row.query) * a_.keys;
    vector_.finish({.random = random_.get(), .dropout = a_.dropout}, {first, 0, count}, x, x);
  }

  void weigh_and_drop(ScoreRow row, int64_t count, float* s) const {
    if (!weigh(row, count, s)) std::fill_n(s, count, 0.0F);
    if (random_) drop(row, count, s);
  }

  Machine machine_;
  const VectorKernels& vector_;
  AttentionLayout a_;
  RowMasks masks_;
  std::array<HeadOperand, 3> inputs_;
  Buffer<const RandomState> random_;
};

class Forward : HeadKernel {
 public:
  Forward(const Machine& machine, KernelContext& context, const AttentionLayout& layout)
      : HeadKernel(machine, context, layout),
        floats_(packed_size(a_.size, a_.keys) + packed_size(a_.keys, a_.value_size) +
                padded(kStripRows * a_.keys)),
        y_(context.output<float>()),
        scratch_(context.scratch<float>(machine.threads * floats_)) {
    context.add_flops(a_.flops(a_.size + a_.value_size));
  }

  void operator()() const {
    masks_.find_reaches();
    const int64_t heads = a_.batch * a_.heads;
    const int64_t strips = (a_.queries + kStripRows - 1) / kStripRows;
    const int64_t pieces = std::min(strips, (int64_t{2} * machine_.threads + heads - 1) / heads);
    machine_.for_tasks(heads * pieces, [&](int64_t task, int thread) {
      const auto [head, piece] = std::div(task, pieces);
      const auto start = [&](int64_t i) {
        return std::min(strips * i / pieces * kStripRows, a_.queries);
      };
      attend({head / a_.heads, head % a_.heads, start(piece)}, start(piece + 1),
             scratch_.get() + thread * floats_);
    });
  }

 private:
  /// From that row up to query `end` of its head.
  void attend(ScoreRow top, int64_t end, float* room) const {
    const Packed keys = pack(input(Attention::k, top.item, top.head), true, a_.size, a_.keys, room);
    const Packed values =
        pack(input(Attention::v, top.item, top.head), false, a_.keys, a_.value_size, room);
    for (; top.query < end; top.query += kStripRows) {
      const int64_t rows = std::min(kStripRows, end - top.query);
      const int64_t count = masks_.reach(top, rows);
      multiply(input(Attention::q, top.item, top.head, top.query), keys, room, count,
               {rows, count, a_.size});
      for (int64_t i = 0; i < rows; ++i)
        weigh_and_drop({top.item, top.head, top.query + i}, count, room + i * count);
      multiply({room, count}, values, y_.get() + a_.y.at(top.item, top.head, top.query), a_.y.row,
               {rows, a_.value_size, count});
    }
  }

  int64_t floats_;
  Out y_, scratch_;
};

/// For a few queries, packing would cost more than it saves. Those of all heads that share keys are
/// the rows of one product.
class Decoding : HeadKernel {
 public:
  static bool suits(const AttentionLayout& layout) { return layout.queries < kStripRows; }

  Decoding(const Machine& machine, KernelContext& context, const AttentionLayout& layout)
      : HeadKernel(machine, context, layout, true),
        group_(a_.heads / a_.kv_heads),
        floats_(padded(kStripRows * (a_.size + a_.keys + a_.value_size))),
        y_(context.output<float>()),
        scratch_(context.scratch<float>(machine.threads * floats_)) {
    context.add_flops(a_.flops(a_.size + a_.value_size));
  }

  void operator()() const {
    masks_.find_reaches();
    const int64_t rows = group_ * a_.queries;
    const int64_t strips = (rows + kStripRows - 1) / kStripRows;
    machine_.for_tasks(a_.batch * a_.kv_heads * strips, [&](int64_t task, int thread) {
      const auto [shared, strip] = std::div(task, strips);
      std::array<ScoreRow, kStripRows> all{};
      size_t count = 0;
      for (int64_t i = rows * strip / strips; i < rows * (strip + 1) / strips; ++i)
        all[count++] = {shared / a_.kv_heads, shared % a_.kv_heads * group_ + i / a_.queries,
                        i % a_.queries};
      attend({all.data(), count}, scratch_.get() + thread * floats_);
    });
  }

 private:
  void attend(std::span<const ScoreRow> rows, float* q) const {
    const int64_t height = std::ssize(rows);
    float* const scores = q + kStripRows * a_.size;
    float* const y = scores + kStripRows * a_.keys;
    int64_t count = 0;
    for (int64_t i = 0; i < height; ++i) {
      const auto [item, head, query] = rows[i];
      std::copy_n(input(Attention::q, item, head, query).data, a_.size, q + i * a_.size);
      count = std::max(count, masks_.reach(rows[i], 1));
    }
    const auto times = [&](const float* a, size_t which, float* c, int64_t columns, int64_t depth) {
      const auto& [buffer, layout] = inputs_[which];
      const int64_t first = layout.at(rows[0].item, own_head(which, rows[0].head));
      const char* b =
          reinterpret_cast<const char*>(buffer.get()) + first * bits(buffer.dtype()) / 8;
      vector_.multiply_few({a, depth, b, buffer.dtype(), which == Attention::k, layout.row,
                            vector_.panel_width, c, columns, height, columns, depth});
    };
    times(q, Attention::k, scores, count, a_.size);
    for (int64_t i = 0; i < height; ++i) weigh_and_drop(rows[i], count, scores + i * count);
    times(scores, Attention::v, y, a_.value_size, count);
    for (int64_t i = 0; i < height; ++i)
      std::copy_n(y + i * a_.value_size, a_.value_size,
                  y_.get() + a_.y.at(rows[i].item, rows[i].head, rows[i].query));
  }

  int64_t group_, floats_;
  Out y_, scratch_;
};

class Backward : HeadKernel {
 public:
  Backward(const Machine& machine, KernelContext& context, const AttentionLayout& layout)
      : HeadKernel(machine, context, layout),
        block_(std::min(16 * kStripRows, a_.queries)),
        pitch_(padded(a_.keys) + 16),  // A power of two would put a column into one cache set.
        floats_(packed_size(a_.size, a_.keys) + packed_size(a_.value_size, a_.keys) +
                packed_size(a_.keys, a_.size) + packed_size(block_, a_.size) +
                packed_size(block_, a_.value_size) + (2 * block_ + 1) * pitch_),
        dy_(context.input<float>(0)),
        scratch_(context.scratch<float>(machine.threads * floats_)),
        batch_parts_(a_.batch),
        head_parts_(a_.kv_heads) {
    context.add_flops(a_.flops(3 * a_.size + 2 * a_.value_size));
    for (size_t which = 0; which < gradients_.size(); ++which) {
      const size_t slot = a_.slots[which];
      gradients_[which] = slot != which
                              ? gradients_[slot]
                              : context.output_or_scratch<float>(
                                    slot, element_count(context.input_sizes(a_.first + slot)));
    }
    for (const size_t slot : {Attention::bias, Attention::second_bias}) {
      if (!context.node().output(slot)) continue;
      const Ints sizes = context.output_sizes(slot);
      const Ints strides = broadcast_strides(sizes, Ints(4));
      dbiases_.push_back({context.output<float>(slot), strides, element_count(sizes)});
      // No two threads may add to one element.
      if (strides[0] == 0) batch_parts_ = 1;
      if (strides[1] == 0) head_parts_ = 1;
    }
  }

  void operator()() const {
    masks_.find_reaches();
    for (const BiasGradient& d : dbiases_) std::fill_n(d.buffer.get(), d.count, 0.0F);
    machine_.for_tasks(batch_parts_ * head_parts_, [&](int64_t task, int thread) {
      for (int64_t item = task / head_parts_; item < a_.batch; item += batch_parts_) {
        for (int64_t head = task % head_parts_; head < a_.kv_heads; head += head_parts_)
          differentiate(item, head, scratch_.get() + thread * floats_);
      }
    });
  }

 private:
  struct BiasGradient {
    Out buffer;
    Ints strides;
    int64_t count;
  };
  struct SharedHead {
    Packed keys_transposed, values_transposed, keys;
  };

  float* gradient(size_t which, int64_t item, int64_t head, int64_t row = 0) const {
    return gradients_[which].get() + a_.dense[which].at(item, own_head(which, head), row);
  }

  /// One head of the keys, with all the queries that share it.
  void differentiate(int64_t item, int64_t kv_head, float* room) const {
    const int64_t group = a_.heads / a_.kv_heads;
    const int64_t first = kv_head * group;
    const SharedHead shared{
        pack(input(Attention::k, item, first), true, a_.size, a_.keys, room),
        pack(input(Attention::v, item, first), true, a_.value_size, a_.keys, room),
        pack(input(Attention::k, item, first), false, a_.keys, a_.size, room)};
    for (int64_t key = 0; key < a_.keys; ++key) {
      std::fill_n(gradient(Attention::k, item, first, key), a_.size, 0.0F);
      std::fill_n(gradient(Attention::v, item, first, key), a_.value_size, 0.0F);
    }
    for (int64_t head = first; head < first + group; ++head) {
      for (int64_t top = 0; top < a_.queries; top += block_)
        differentiate({item, head, top}, shared, room);
    }
  }

  void differentiate(ScoreRow top, const SharedHead& shared, float* room) const {
    const auto [item, head, query] = top;
    const int64_t rows = std::min(block_, a_.queries - query);
    const int64_t count = masks_.reach(top, rows);
    const Matrix q = input(Attention::q, item, head, query);
    const Matrix dy{dy_.get() + a_.y.at(item, head, query), a_.y.row};
    const Packed packed_q = pack(q, false, rows, a_.size, room);
    const Packed packed_dy = pack(dy, false, rows, a_.value_size, room);
    float* const weights = room;
    float* const d = weights + block_ * pitch_;
    multiply(q, shared.keys_transposed, weights, pitch_, {rows, count, a_.size});
    multiply(dy, shared.values_transposed, d, pitch_, {rows, count, a_.value_size});
    for (int64_t i = 0; i < rows; ++i)
      through_softmax({item, head, query + i}, count, weights + i * pitch_, d + i * pitch_,
                      d + block_ * pitch_);
    multiply({d, pitch_}, shared.keys, gradient(Attention::q, item, head, query),
             a_.dense[Attention::q].row, {rows, a_.size, count});
    multiply({d, 1, pitch_}, packed_q, gradient(Attention::k, item, head),
             a_.dense[Attention::k].row, {count, a_.size, rows}, true);
    multiply({weights, 1, pitch_}, packed_dy, gradient(Attention::v, item, head),
             a_.dense[Attention::v].row, {count, a_.value_size, rows}, true);
  }

  /// `s` goes from the products to the weights that the values met, and `d` from the gradient of
  /// those to the gradient of the products.
  void through_softmax(ScoreRow row, int64_t count, float* s, float* d, float* kept) const {
    const bool counts = weigh(row, count, s);
    if (random_) {
      std::fill_n(kept, count, 1.0F);
      drop(row, count, kept);
      vector_.binary(Binary::mul, d, 1, kept, 1, count, d);
    }
    vector_.softmax_grad(s, count, d);
    if (!counts) std::fill_n(s, count, 0.0F);
    if (random_) vector_.binary(Binary::mul, s, 1, kept, 1, count, s);
    if (a_.settings.fills_last) masks_.fill(row, count, 0, d);
    for (const BiasGradient& dbias : dbiases_) {
      float* const sums = dbias.buffer.get() + row.offset(dbias.strides);
      if (dbias.strides[3] == 0) {
        *sums += static_cast<float>(vector_.sum(d, count));
      } else {
        vector_.accumulate(d, count, sums);
      }
    }
    if (!a_.settings.fills_last) masks_.fill(row, count, 0, d);
    vector_.binary(Binary::mul, d, 1, &a_.settings.scale, 0, count, d);
  }

  int64_t block_, pitch_, floats_;
  In dy_;
  Out scratch_;
  std::array<Out, 3> gradients_;
  std::vector<BiasGradient> dbiases_;
  int64_t batch_parts_, head_parts_;
};

Kernel forward(const Machine& machine, KernelContext& context) {
  const std::optional<AttentionLayout> layout = AttentionLayout::of(context);
  if (!layout) return {};
  if (Decoding::suits(*layout)) return Decoding(machine, context, *layout);
  return Forward(machine, context, *layout);
}

Kernel backward(const Machine& machine, KernelContext& context) {
  const std::optional<AttentionLayout> layout = AttentionLayout::of(context);
  return layout ? Kernel(Backward(machine, context, *layout)) : Kernel();
}

}  // namespace

void add_attention_kernels(const Kernels& kernels) {
  kernels.add("TiledAttention", forward);
  kernels.add("TiledAttentionGrad", backward);
}

}  // namespace solder::cpu
