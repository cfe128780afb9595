// The steps that a block takes, forward and backward.
#include "block_kernels.h"

#include <algorithm>

#include "block_layout.h"
#include "operands.h"
#include "solder/ir/scaling.h"

namespace solder {
namespace {

/// What the two directions share.
class Stages {
 protected:
  Stages(const BlockSteps& steps, KernelContext& context)
      : steps_(steps), context_(context), block_(context), operands_(steps, context) {}

  In input(size_t slot) { return operands_.input(block_.x(slot)); }
  Out output(size_t slot) { return operands_.output(slot); }
  RowNorm norm_of(int64_t columns) {
    return {input(block_.scale), {}, block_.epsilon, block_.rows, columns, block_.centres};
  }

  bool is_fp8(const Block::Stage& stage) const {
    return context_.node().input(block_.x(stage.scalings));
  }
  /// `which` of the stage's scalings: 0 for x, 1 for w, 2 for dy. `next` is an output slot.
  In quantize(const Block::Stage& stage, size_t which, size_t next, In x, int64_t count) {
    Quantizing q{x, context_.scratch<float>(count), count};
    const size_t slot = block_.x(stage.scalings + which);
    const ScalingRecipe recipe = ScalingRecipe::of(context_.attributes());
    q.dtype = which == 2 ? DType::float8e5m2 : DType::float8e4m3;
    q.rule = {static_cast<float>(largest(q.dtype)),
              static_cast<int>(context_.input_sizes(slot)[0] - Scaling::kHistory),
              static_cast<int>(recipe.margin), recipe.power_of_two};
    q.state = context_.input<float>(slot);
    q.next_state = context_.output<float>(next);
    kernels_.push_back(steps_.quantize(context_, q));
    return q.y;
  }
  /// As the stage's product takes it.
  In weight_of(const Block::Stage& stage, size_t next) {
    const size_t slot = block_.x(stage.weight);
    if (!is_fp8(stage)) return operands_.weight(slot);
    return quantize(stage, 1, next, input(stage.weight), element_count(context_.input_sizes(slot)));
  }

  const BlockSteps& steps_;
  KernelContext& context_;
  BlockLayout block_;
  Operands operands_;
  std::vector<Kernel> kernels_;
};

/// Builds a forward kernel.
class Forward : Stages {
 public:
  Forward(const BlockSteps& steps, KernelContext& context) : Stages(steps, context), h_(input(0)) {}

  Kernel build() && {
    const Out y = operands_.output_or_scratch(0, block_.rows * block_.output_width);
    if (block_.norm == NormPlace::pre) {
      const Out inner = operands_.output_or_scratch(block_.inner, block_.rows * block_.input_width);
      kernels_.push_back(steps_.norm(norm_with_shift(block_.input_width), h_, inner));
      h_ = inner;
    }
    if (block_.expand)
      expand(block_.project
                 ? operands_.output_or_scratch(block_.hidden, block_.rows * block_.hidden_width)
                 : y);
    if (block_.project) project(y);
    return operands_.around(kernels_);
  }

 private:
  void expand(Out hidden) {
    Outlet to = outlet(block_.expand, hidden, block_.hidden_width);
    to.epilogue.activation = block_.activation;
    to.epilogue.slope = output(block_.slope);
    if (block_.gate == Gate::none) {
      multiply(block_.expand, to);
    } else {
      const Out z =
          operands_.output_or_scratch(block_.slope, 2 * block_.rows * block_.hidden_width);
      multiply(block_.expand, {z, {.bias = std::exchange(to.epilogue.bias, {})}});
      kernels_.push_back(steps_.gate(
          {z, hidden, to.epilogue, block_.gate == Gate::first, block_.rows, block_.hidden_width}));
    }
    h_ = hidden;
  }

  void project(Out y) {
    const Block::Stage& stage = block_.project;
    const bool is_post = block_.norm == NormPlace::post;
    const bool saves_sum = is_post && context_.node().output(block_.inner);
    Outlet to = outlet(stage, saves_sum ? output(block_.inner) : y, block_.output_width);
    to.epilogue.addend = input(block_.residual);
    to.epilogue.scale = block_.branch_scale;
    to.epilogue.addend_scale = block_.residual_scale;
    to.epilogue.mask = context_.output<uint8_t>(block_.mask);
    multiply(stage, to);
    if (is_post) kernels_.push_back(steps_.norm(norm_with_shift(block_.output_width), to.y, y));
  }

  void multiply(const Block::Stage& stage, const Outlet& to) {
    Product p = product_of(stage);
    if (const Node* packed = context_.node().input(stage.weight)->producer();
        packed && packed->is("FromPanels")) {
      p.b_in_panels = true;
      const In panels = context_.view_input<float>(*packed->input(0));
      return kernels_.push_back(steps_.product(context_, p, h_, panels, to));
    }
    const In x = is_fp8(stage) ? quantize(stage, 0, stage.next_scalings, h_, p.m * p.k) : h_;
    const In w = weight_of(stage, stage.next_scalings + 1);
    kernels_.push_back(steps_.product(context_, p, x, w, to));
  }

  Product product_of(const Block::Stage& stage) const {
    const auto [in, out] = block_.widths(stage);
    return {block_.rows, out, in, false, stage.transposed};
  }
  Outlet outlet(const Block::Stage& stage, Out y, int64_t width) {
    return {y,
            {.bias = input(stage.bias),
             .random = stage.drops ? context_.random() : Buffer<const RandomState>(),
             .dropout = DropoutRule::of(stage.ratio, stage.stream)
                            .within(context_.shard(), block_.rows * width)}};
  }
  RowNorm norm_with_shift(int64_t columns) {
    RowNorm norm = norm_of(columns);
    norm.shift = input(block_.shift);
    return norm;
  }

  In h_;  // The value so far.
};

/// Builds a backward kernel, stage by stage from the block's output to its input.
class Backward : Stages {
 public:
  Backward(const BlockSteps& steps, KernelContext& context)
      : Stages(steps, context), d_(operands_.input(0)) {}

  Kernel build() && {
    Out bias = enter();
    if (block_.expand && block_.project) {
      weight_gradient(block_.project, saved(block_.hidden), bias);
      if (!wants_any({0, block_.expand.weight, block_.expand.bias, block_.expand.scalings + 2}) &&
          !wants_pre_norm())
        return operands_.around(kernels_);
      bias = output(block_.expand.bias);
      Outlet to{operands_.scratch_after(block_.y(block_.hidden))};
      if (block_.gate == Gate::none)
        to = {to.y, {.factor = saved(block_.slope)}, std::exchange(bias, {})};
      input_gradient(block_.project, to);
    }
    if (block_.gate != Gate::none) {
      const Out dz = operands_.scratch(2 * block_.rows * block_.hidden_width);
      kernels_.push_back(
          steps_.gate_gradient(block_.rows, block_.hidden_width, d_, saved(block_.slope), dz));
      d_ = dz;
    }
    const Block::Stage& first = block_.expand ? block_.expand : block_.project;
    weight_gradient(first, block_.norm == NormPlace::pre ? saved(block_.inner) : input(0), bias);

    const In residual = block_.residual == 0 ? d_residual_ : In();
    if (wants_pre_norm()) {
      const Out dx = operands_.output_or_scratch(0, block_.rows * block_.input_width);
      input_gradient(first, {dx});
      norm_gradient(block_.input_width, input(0), residual, dx, {});
    } else if (wants_any({0})) {
      input_gradient(first,
                     {output(0), {.addend = residual, .addend_scale = block_.residual_scale}});
    }
    const Out own = block_.residual == 0 ? Out() : output(block_.residual);
    if (own && (d_residual_ != In(own) || block_.residual_scale != 1)) {
      kernels_.push_back(steps_.pass(context_, block_.rows, block_.output_width, d_residual_,
                                     {own, {.scale = block_.residual_scale}}));
    }
    return operands_.around(kernels_);
  }

 private:
  /// One pass over the rows of dy, back to the last linear layer: through the post-norm, then the
  /// dropout or the activation, summing the bias gradient on the way. If there is no such pass to
  /// make, returns where that gradient still has to go.
  Out enter() {
    const int64_t width = block_.output_width;
    const Block::Stage& last = block_.project ? block_.project : block_.expand;
    Outlet to{.column_sums = output(last.bias)};
    to.epilogue.scale = block_.branch_scale;
    if (!block_.project && block_.gate == Gate::none) to.epilogue.factor = saved(block_.slope);
    if (block_.project.drops) {
      to.epilogue.saved_mask = context_.input<uint8_t>(block_.y(block_.mask));
      to.epilogue.dropout = DropoutRule::of(last.ratio, last.stream);
    }
    if (!to.epilogue.is_empty()) to.y = operands_.scratch(block_.rows * width);

    const bool makes_pass = to.y || block_.norm == NormPlace::post;
    if (block_.norm == NormPlace::post) {
      const Out d_sum = operands_.output_or_scratch(
          block_.residual == 0 ? Block::kNone : block_.residual, block_.rows * width);
      norm_gradient(width, saved(block_.inner), {}, d_sum, to);
    } else if (to.y) {
      kernels_.push_back(steps_.pass(context_, block_.rows, width, d_, to));
    }
    d_residual_ = d_;
    if (to.y) d_ = to.y;
    return makes_pass ? Out() : to.column_sums;
  }

  void weight_gradient(const Block::Stage& stage, In x, Out db) {
    const auto [in, out] = block_.widths(stage);
    const Product p{stage.transposed ? out : in, stage.transposed ? in : out, block_.rows, true};
    const In a = stage.transposed ? d_ : x;
    const In b = stage.transposed ? x : d_;
    const Out dw = output(stage.weight);
    if (is_fp8(stage)) {
      // The forward pass rounded x with the same state, so rounding it again gives the same codes.
      dy_ = quantize(stage, 2, stage.scalings + 2, d_, p.k * out);
      if (db) kernels_.push_back(steps_.pass(context_, block_.rows, out, d_, {.column_sums = db}));
      if (!dw) return;
      const In rounded = quantize(stage, 0, Block::kNone, x, p.k * in);
      kernels_.push_back(steps_.product(context_, p, stage.transposed ? dy_ : rounded,
                                        stage.transposed ? rounded : dy_, {dw}));
    } else if (dw && db) {
      kernels_.push_back(
          steps_.weight_and_bias_gradient(context_, p, a, b, dw, stage.transposed, db));
    } else if (dw) {
      kernels_.push_back(steps_.product(context_, p, a, b, {dw}));
    } else if (db) {
      kernels_.push_back(steps_.pass(context_, block_.rows, out, d_, {.column_sums = db}));
    }
  }

  void input_gradient(const Block::Stage& stage, const Outlet& to) {
    const auto [in, out] = block_.widths(stage);
    const Product p{block_.rows, in, out, false, !stage.transposed};
    const In w = weight_of(stage, Block::kNone);
    kernels_.push_back(steps_.product(context_, p, is_fp8(stage) ? dy_ : d_, w, to));
    d_ = to.y;
  }

  void norm_gradient(int64_t columns, In x, In addend, Out dx, const Outlet& then) {
    kernels_.push_back(
        steps_.norm_gradient(context_, {norm_of(columns), x, d_, addend, dx, output(block_.scale),
                                        output(block_.shift), then, block_.residual_scale}));
    d_ = dx;
  }

  bool wants_any(std::initializer_list<size_t> slots) const {
    return std::ranges::any_of(slots, [&](size_t slot) { return context_.node().output(slot); });
  }
  bool wants_pre_norm() const {
    return block_.norm == NormPlace::pre && wants_any({0, block_.scale, block_.shift});
  }
  In saved(size_t slot) {
    context_.input_type(block_.y(slot));  // Throws if the file lacks it.
    return operands_.input(block_.y(slot));
  }

  In dy_;          // `d_`, as the last FP8 stage rounded it.
  In d_;           // The gradient so far.
  In d_residual_;  // The gradient of the sum with the residual.
};

}  // namespace

Kernel block_forward(const BlockSteps& steps, KernelContext& context) {
  return Forward(steps, context).build();
}

Kernel block_backward(const BlockSteps& steps, KernelContext& context) {
  return Backward(steps, context).build();
}

}  // namespace solder
