// Attention, a head at a time. Going forward, only a strip of rows of the scores exists at once.
#include <array>
#include <cmath>

#include "machine.h"
#include "solder/ir/gradient.h"
#include "solder/ir/op_geometry.h"

namespace solder::cpu {
namespace {

/// A matrix for each batch item and head, whose rows are dense.
struct Heads {
  size_t slot = 0;
  int64_t batch = 0, count = 0, rows = 0, columns = 0;
  int64_t first = 0, batch_stride = 0, head_stride = 0, row_stride = 0;

  static Heads of(size_t slot, const Ints& s, int64_t heads) {
    if (s.size() == 4)
      return {slot, s[0], s[1], s[2], s[3], 0, s[1] * s[2] * s[3], s[2] * s[3], s[3]};
    return {slot, s[0], heads, s[1], s[2] / heads, 0, s[1] * s[2], s[2] / heads, s[2]};
  }
  int64_t at(int64_t item, int64_t head, int64_t row = 0) const {
    return first + item * batch_stride + head * head_stride + row * row_stride;
  }
};

/// What is added to the scores, or chooses among them.
template <class T>
struct Term {
  Buffer<const T> buffer;
  Ints strides;

  const T* row(int64_t item, int64_t head, int64_t index) const {
    return buffer.get() + item * strides[0] + head * strides[1] + index * strides[2];
  }
};

struct Matrix {
  const float* data;
  int64_t row_stride;
  int64_t column_stride = 1;
};

class AttentionKernel {
 public:
  /// `first` is the slot of the forward op's first input.
  AttentionKernel(const Machine& machine, KernelContext& context, size_t first)
      : machine_(machine),
        vector_(*machine.vector),
        a_(Attention::of(context.attributes())),
        score_type_(score_type(context.attributes())),
        rule_(DropoutRule::of(a_.ratio, a_.stream)) {
    const auto heads_of = [&](size_t slot, int64_t count) {
      return Heads::of(slot, context.input_sizes(first + slot), count);
    };
    if (context.node().input(first + Attention::k)) {
      q_ = heads_of(Attention::q, a_.heads);
      k_ = heads_of(Attention::k, a_.kv_heads);
      v_ = heads_of(Attention::v, a_.kv_heads);
    } else {
      q_ = k_ = v_ = heads_of(Attention::q, a_.heads + 2 * a_.kv_heads);
      q_.count = a_.heads;
      k_.count = v_.count = a_.kv_heads;
      k_.first = q_.count * q_.columns;
      v_.first = k_.first + k_.count * k_.columns;
    }
    y_ = Heads::of(0,
                   a_.merges_heads ? Ints{q_.batch, q_.rows, q_.count * v_.columns}
                                   : Ints{q_.batch, q_.count, q_.rows, v_.columns},
                   std::max<int64_t>(q_.count, 1));
    scores_ = {q_.batch, q_.count, q_.rows, k_.rows};
    is_plain_ = element_count(scores_) * q_.columns * v_.columns > 0 && k_.batch == q_.batch &&
                v_.batch == q_.batch && k_.count == v_.count && k_.count > 0 &&
                q_.count % k_.count == 0;
    for (const size_t slot : {Attention::bias, Attention::second_bias, Attention::keep}) {
      const Value* term = context.node().input(first + slot);
      is_plain_ = is_plain_ &&
                  (!term || to_ints(broadcast(term->type().dims(), to_shape(scores_))) == scores_);
    }
    if (!is_plain_) return;
    for (const Heads* x : {&q_, &k_, &v_}) inputs_[x->slot] = context.input<float>(first + x->slot);
    keep_ = term<uint8_t>(context, first + Attention::keep);
    context.add_flops((first == 0 ? 2.0 : 4.0) *
                      static_cast<double>(element_count(scores_) * (q_.columns + v_.columns)));
  }

  Kernel forward(KernelContext& context) && {
    if (!is_plain_) return {};
    for (const size_t slot : {Attention::bias, Attention::second_bias}) {
      if (context.node().input(slot)) biases_.push_back(term<float>(context, slot));
    }
    const int64_t heads = q_.batch * q_.count;
    const int64_t strips = (q_.rows + kStripRows - 1) / kStripRows;
    const int64_t pieces = std::min(strips, (int64_t{2} * machine_.threads + heads - 1) / heads);
    const int64_t floats = packed_size(q_.columns, k_.rows) + packed_size(k_.rows, v_.columns) +
                           padded(kStripRows * k_.rows);
    const Epilogue dropout{.dropout = rule_.within(context.shard(), heads * q_.rows * k_.rows)};
    return [=, self = *this, y = context.output_or_scratch<float>(0, heads * q_.rows * v_.columns),
            weights = context.output<float>(Attention::weights),
            mask = context.output<uint8_t>(Attention::mask),
            random = a_.ratio != 0 ? context.random() : Buffer<const RandomState>(),
            scratch = context.scratch<float>(machine_.threads * floats)] {
      Epilogue e = dropout;
      e.random = random.get();
      e.mask = mask.get();
      self.machine_.for_tasks(heads * pieces, [&](int64_t task, int thread) {
        const auto row = [&](int64_t piece) {
          return std::min(strips * piece / pieces * kStripRows, self.q_.rows);
        };
        self.attend(task / pieces, row(task % pieces), row(task % pieces + 1), e, y.get(),
                    weights.get(), scratch.get() + thread * floats);
      });
    };
  }

  Kernel backward(KernelContext& context) && {
    const Node& node = context.node();
    if (!is_plain_ || node.output(Attention::bias) || node.output(Attention::second_bias))
      return {};
    const GradLayout layout = GradLayout::of(node);
    std::array<Out, 3> gradients;
    for (const Heads* x : {&q_, &k_, &v_})
      gradients[x->slot] = context.output_or_scratch<float>(x->slot, x->batch * x->batch_stride);
    const int64_t longest = std::max(q_.rows, k_.rows);
    const int64_t widest = std::max(q_.columns, v_.columns);
    const int64_t floats = std::max(packed_size(longest, widest), packed_size(widest, longest)) +
                           2 * padded(q_.rows * k_.rows);
    return [=, self = *this, dy = context.input<float>(0),
            weights = context.input<float>(layout.y(Attention::weights)),
            mask = a_.ratio != 0 ? context.input<uint8_t>(layout.y(Attention::mask))
                                 : Buffer<const uint8_t>(),
            scratch = context.scratch<float>(machine_.threads * floats)] {
      const int64_t group = self.q_.count / self.k_.count;
      self.machine_.for_tasks(self.k_.batch * self.k_.count, [&](int64_t task, int thread) {
        for (int64_t head = task * group; head < (task + 1) * group; ++head)
          self.differentiate(head, dy.get(), weights.get(), mask.get(), gradients,
                             scratch.get() + thread * floats);
      });
    };
  }

 private:
  template <class T>
  Term<T> term(KernelContext& context, size_t slot) const {
    if (!context.node().input(slot)) return {};
    return {context.input<T>(slot), broadcast_strides(context.input_sizes(slot), scores_)};
  }
  static int64_t padded(int64_t floats) { return (floats + 15) / 16 * 16; }
  int64_t packed_size(int64_t depth, int64_t columns) const {
    return padded(
        depth * ((columns + vector_.panel_width - 1) / vector_.panel_width * vector_.panel_width));
  }
  const float* data(const Heads& x, int64_t item, int64_t head, int64_t row = 0) const {
    return inputs_[x.slot].get() + x.at(item, head, row);
  }

  /// c (+)= a · the packed panels.
  void multiply(Matrix a, const float* panels, float* c, int64_t c_stride, int64_t rows,
                int64_t columns, int64_t depth, bool accumulate = false) const {
    for (int64_t row = 0; row < rows; row += kStripRows) {
      const float* strip = a.data + row * a.row_stride;
      vector_.multiply({strip, a.row_stride, a.column_stride, panels, c + row * c_stride, c_stride,
                        std::min(kStripRows, rows - row), columns, depth, accumulate, strip});
    }
  }

  void fill_hidden(float* scores, int64_t item, int64_t head, int64_t row, float fill) const {
    if (!keep_.buffer) return;
    const uint8_t* kept = keep_.row(item, head, row);
    for (int64_t i = 0, step = keep_.strides[3]; i < k_.rows; ++i)
      scores[i] = kept[i * step] ? scores[i] : fill;
  }

  void round_row(float* scores) const {
    constexpr int64_t kPiece = 512;
    uint16_t halves[kPiece];
    for (int64_t done = 0; done < k_.rows; done += kPiece) {
      const int64_t count = std::min(kPiece, k_.rows - done);
      vector_.narrow(score_type_, scores + done, count, halves);
      vector_.widen(score_type_, halves, count, scores + done);
    }
  }

  /// Rows `begin` up to `end` of one head, which is counted across the batch.
  void attend(int64_t index, int64_t begin, int64_t end, const Epilogue& dropout, float* y,
              float* weights, float* keys) const {
    const int64_t item = index / q_.count;
    const int64_t head = index % q_.count;
    const int64_t shared = head / (q_.count / k_.count);
    const int64_t length = k_.rows;
    float* const values = keys + packed_size(q_.columns, length);
    float* const strip = values + packed_size(length, v_.columns);
    vector_.pack_panels(data(k_, item, shared), k_.row_stride, true, q_.columns, length, keys);
    vector_.pack_panels(data(v_, item, shared), v_.row_stride, false, length, v_.columns, values);
    for (int64_t top = begin; top < end; top += kStripRows) {
      const int64_t rows = std::min(kStripRows, end - top);
      multiply({data(q_, item, head, top), q_.row_stride}, keys, strip, length, rows, length,
               q_.columns);
      for (int64_t row = top; row < top + rows; ++row) {
        float* const s = strip + (row - top) * length;
        if (a_.scale != 1) vector_.binary(Binary::mul, s, 1, &a_.scale, 0, length, s);
        if (!a_.fills_last) fill_hidden(s, item, head, row, a_.fill);
        for (const Term<float>& bias : biases_) {
          vector_.binary(Binary::add, s, 1, bias.row(item, head, row), bias.strides[3], length, s);
          if (is_half(score_type_)) round_row(s);
        }
        if (a_.fills_last) fill_hidden(s, item, head, row, a_.fill);
        vector_.softmax(s, length, s);
        const int64_t at = (index * q_.rows + row) * length;
        if (weights) std::copy_n(s, length, weights + at);
        // One weight is NaN only if its whole row is.
        if (a_.guards_nan && std::isnan(*s)) std::fill_n(s, length, 0.0F);
        if (dropout.random) vector_.finish(dropout, {at, 0, length}, s, s);
      }
      multiply({strip, length}, values, y + y_.at(item, head, top), y_.row_stride, rows, v_.columns,
               length);
    }
  }

  void differentiate(int64_t index, const float* dy, const float* weights, const uint8_t* mask,
                     const std::array<Out, 3>& gradients, float* used) const {
    const int64_t item = index / q_.count;
    const int64_t head = index % q_.count;
    const int64_t group = q_.count / k_.count;
    const int64_t shared = head / group;
    const int64_t length = k_.rows;
    float* const d = used + padded(q_.rows * length);
    float* const panels = d + padded(q_.rows * length);
    dy += y_.at(item, head);

    vector_.pack_panels(data(v_, item, shared), v_.row_stride, true, v_.columns, length, panels);
    multiply({dy, y_.row_stride}, panels, d, length, q_.rows, length, v_.columns);
    const Epilogue dropout{.saved_mask = mask, .dropout = rule_};
    for (int64_t row = 0; row < q_.rows; ++row) {
      const int64_t at = (index * q_.rows + row) * length;
      float* const ds = d + row * length;
      vector_.finish(dropout, {at, 0, length}, weights + at, used + row * length);
      if (a_.guards_nan && std::isnan(weights[at])) std::fill_n(used + row * length, length, 0.0F);
      if (mask) vector_.finish(dropout, {at, 0, length}, ds, ds);
      vector_.softmax_grad(weights + at, length, ds);
      fill_hidden(ds, item, head, row, 0);
      vector_.binary(Binary::mul, ds, 1, &a_.scale, 0, length, ds);
    }
    // Each gradient is a · b, where b has a row for each column of a.
    const auto gradient = [&](const Heads& x, int64_t own_head, Matrix a, const float* b,
                              const Heads& of_b, bool accumulate) {
      vector_.pack_panels(b, of_b.row_stride, false, of_b.rows, of_b.columns, panels);
      multiply(a, panels, gradients[x.slot].get() + x.at(item, own_head), x.row_stride, x.rows,
               x.columns, of_b.rows, accumulate);
    };
    gradient(q_, head, {d, length}, data(k_, item, shared), k_, false);
    gradient(k_, shared, {d, 1, length}, data(q_, item, head), q_, head % group != 0);
    gradient(v_, shared, {used, 1, length}, dy, y_, head % group != 0);
  }

  Machine machine_;
  const VectorKernels& vector_;
  Attention a_;
  DType score_type_;
  DropoutRule rule_;
  Heads q_, k_, v_, y_;
  Ints scores_;
  bool is_plain_ = false;  // Nothing is empty, and only the terms broadcast.
  std::array<In, 3> inputs_;
  std::vector<Term<float>> biases_;
  Term<uint8_t> keep_;
};

}  // namespace

void add_attention_kernels(const Kernels& kernels) {
  kernels.add("FusedAttention", [](const Machine& machine, KernelContext& context) {
    return AttentionKernel(machine, context, 0).forward(context);
  });
  kernels.add("FusedAttentionGrad", [](const Machine& machine, KernelContext& context) {
    return AttentionKernel(machine, context, GradLayout::of(context.node()).x()).backward(context);
  });
}

}  // namespace solder::cpu
