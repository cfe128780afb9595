// Matrix products and the fused ops around them, forward and backward. Linear is a block with
// nothing but its `project` stage.
#include "gemm.h"
#include "rows.h"
#include "solder/kernels/block_layout.h"

namespace solder::cpu {
namespace {

using In = Buffer<const float>;
using Out = Buffer<float>;

Norm norm_of(KernelContext& context, const BlockLayout& block, int64_t columns) {
  return {context.input<float>(block.x(block.scale)), block.epsilon, block.rows, columns};
}

Kernel forward(const Machine& machine, KernelContext& context) {
  const BlockLayout block(context);
  std::vector<Kernel> steps;
  In h = context.input<float>(0);

  const auto norm = [&](int64_t columns, Out y) {
    steps.emplace_back([=, norm = norm_of(context, block, columns),
                        shift = context.optional_input<float>(block.shift)] {
      norm.forward(machine, h.get(), shift.get(), y.get());
    });
    h = y;
  };
  const auto linear = [&](const Block::Stage& stage, Out y, Activation activation, Out slope,
                          In residual, Buffer<uint8_t> mask) {
    const auto [in, out] = block.widths(stage);
    const Gemm gemm(machine, context, {block.rows, out, in, false, stage.transposed});
    const auto random = stage.drops ? context.random() : Buffer<const RandomState>();
    steps.emplace_back([=, w = context.input<float>(stage.weight),
                        b = context.optional_input<float>(stage.bias),
                        rule = DropoutRule::of(stage.ratio, stage.stream)] {
      gemm(h.get(), w.get(), y.get(),
           {.bias = b.get(),
            .activation = activation,
            .random = random.get(),
            .dropout = rule,
            .addend = residual.get(),
            .slope = slope.get(),
            .mask = mask.get()});
    });
    h = y;
  };

  const Out y = context.output_or_scratch<float>(0, block.rows * block.output_width);
  if (block.norm == NormPlace::pre) {
    norm(block.input_width,
         context.output_or_scratch<float>(block.inner, block.rows * block.input_width));
  }
  if (block.expand) {
    const Out hidden = block.project ? context.output_or_scratch<float>(
                                           block.hidden, block.rows * block.hidden_width)
                                     : y;
    linear(block.expand, hidden, block.activation, context.output<float>(block.slope), {}, {});
  }
  if (block.project) {
    const bool saves_sum = block.norm == NormPlace::post && context.node().output(block.inner);
    linear(block.project, saves_sum ? context.output<float>(block.inner) : y, Activation::none, {},
           context.optional_input<float>(block.residual), context.output<uint8_t>(block.mask));
  }
  if (block.norm == NormPlace::post) norm(block.output_width, y);
  return in_sequence(steps);
}

/// Builds a backward kernel, stage by stage from the block's output to its input.
class Backward {
 public:
  Backward(const Machine& machine, KernelContext& context)
      : machine_(machine), context_(context), block_(context), d_(context.input<float>(0)) {}

  Kernel build() && {
    enter();
    const In x = block_.norm == NormPlace::pre ? saved(block_.inner) : input(0);
    if (block_.expand && block_.project) {
      weight_gradient(block_.project, saved(block_.hidden));
      if (!wants_any({0, block_.expand.weight, block_.expand.bias}) && !wants_pre_norm())
        return in_sequence(steps_);
      input_gradient(block_.project, context_.scratch<float>(block_.rows * block_.hidden_width),
                     saved(block_.slope), {}, output(block_.expand.bias));
    }
    const Block::Stage& first = block_.expand ? block_.expand : block_.project;
    weight_gradient(first, x);

    const In residual = block_.residual == 0 ? d_residual_ : In();
    if (wants_pre_norm()) {
      const Out dx = context_.output_or_scratch<float>(0, block_.rows * block_.input_width);
      input_gradient(first, dx, {}, {}, {});
      steps_.emplace_back([=, backward = norm_backward(block_.input_width), x = input(0)] {
        backward(x.get(), dx.get(), residual.get(), dx.get());
      });
    } else if (wants_any({0})) {
      input_gradient(first, output(0), {}, residual, {});
    }
    return in_sequence(steps_);
  }

 private:
  /// One pass over the rows of dy, back to the last linear layer: through the post-norm, then the
  /// dropout or the activation, summing the bias gradient on the way.
  void enter() {
    const int64_t rows = block_.rows;
    const int64_t width = block_.output_width;
    const Block::Stage& last = block_.project ? block_.project : block_.expand;
    const In dy = d_;
    const In slope = block_.project ? In() : saved(block_.slope);
    const auto mask = block_.project.drops ? context_.input<uint8_t>(block_.y(block_.mask))
                                           : Buffer<const uint8_t>();

    Out d_sum;
    if (block_.norm == NormPlace::post) {
      d_ = d_sum = context_.output_or_scratch<float>(
          block_.residual == 0 ? Block::kNone : block_.residual, rows * width);
    }
    d_residual_ = d_;
    const Out scaled = slope || mask ? context_.scratch<float>(rows * width) : Out();
    if (scaled) d_ = scaled;

    const ColumnSums db(context_, output(last.bias), machine_.parts(rows, width), width);
    const auto each_row = [=, machine = machine_, from = d_residual_, d = d_,
                           rule = DropoutRule::of(last.ratio, last.stream)](int64_t row,
                                                                            int64_t part) {
      const int64_t at = row * width;
      if (scaled) {
        machine.vector->finish({.saved_mask = mask.get(), .dropout = rule, .factor = slope.get()},
                               {at, 0, width}, from.get() + at, scaled.get() + at);
      }
      if (db.wanted()) machine.vector->accumulate(d.get() + at, width, db.row(part));
    };
    steps_.emplace_back([db] { db.begin(); });
    if (d_sum) {
      steps_.emplace_back([=, backward = norm_backward(width), sum = saved(block_.inner)] {
        backward(sum.get(), dy.get(), nullptr, d_sum.get(), each_row);
      });
    } else if (scaled || db.wanted()) {
      steps_.emplace_back([=, machine = machine_] {
        machine.for_ranges(rows, width, [&](int64_t begin, int64_t end, int64_t part) {
          for (int64_t row = begin; row < end; ++row) each_row(row, part);
        });
      });
    }
    steps_.emplace_back([db, machine = machine_] { db.end(machine); });
  }

  void weight_gradient(const Block::Stage& stage, In x) {
    const Out dw = output(stage.weight);
    if (!dw) return;
    auto [m, n] = block_.widths(stage);
    In d = d_;
    if (stage.transposed) {
      std::swap(m, n);
      std::swap(x, d);
    }
    steps_.emplace_back([=, gemm = Gemm(machine_, context_, {m, n, block_.rows, true})] {
      gemm(x.get(), d.get(), dw.get());
    });
  }

  /// dx = (d · wᵀ) ⊙ factor + addend.
  void input_gradient(const Block::Stage& stage, Out dx, In factor, In addend, Out column_sums) {
    const auto [in, out] = block_.widths(stage);
    const Gemm gemm(machine_, context_, {block_.rows, in, out, false, !stage.transposed},
                    column_sums);
    steps_.emplace_back([=, d = d_, w = input(stage.weight)] {
      gemm(d.get(), w.get(), dx.get(), {.factor = factor.get(), .addend = addend.get()});
    });
    d_ = dx;
  }

  NormBackward norm_backward(int64_t columns) {
    return {machine_, context_, norm_of(context_, block_, columns), output(block_.scale),
            output(block_.shift)};
  }

  bool wants_any(std::initializer_list<size_t> slots) const {
    return std::ranges::any_of(slots, [&](size_t slot) { return context_.node().output(slot); });
  }
  bool wants_pre_norm() const {
    return block_.norm == NormPlace::pre && wants_any({0, block_.scale, block_.shift});
  }
  In input(size_t slot) { return context_.input<float>(block_.x(slot)); }
  In saved(size_t slot) { return context_.input<float>(block_.y(slot)); }
  Out output(size_t slot) { return context_.output<float>(slot); }

  const Machine& machine_;
  KernelContext& context_;
  BlockLayout block_;
  std::vector<Kernel> steps_;
  In d_;           // The gradient so far.
  In d_residual_;  // The gradient of the sum with the residual.
};

Kernel backward(const Machine& machine, KernelContext& context) {
  return Backward(machine, context).build();
}

Kernel matmul(const Machine& machine, KernelContext& context) {
  const auto [m, n, k, batch] = MatMulLayout::of(context.input_sizes(0), context.input_sizes(1));
  return [gemm = Gemm(machine, context, {.m = m, .n = n, .k = k, .batch = batch}),
          a = context.input<float>(0), b = context.input<float>(1),
          y = context.output<float>()] { gemm(a.get(), b.get(), y.get()); };
}

}  // namespace

void add_block_kernels(const Kernels& kernels) {
  kernels.add("MatMul", matmul);
  for (const std::string op : kBlockOps) {
    kernels.add(op, forward);
    kernels.add(op + "Grad", backward);
  }
}

}  // namespace solder::cpu
