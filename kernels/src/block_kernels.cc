// The steps that a block takes, forward and backward.
#include "block_kernels.h"

#include <algorithm>

#include "block_layout.h"

namespace solder {
namespace {

RowNorm norm_of(KernelContext& context, const BlockLayout& block, int64_t columns) {
  return {context.input<float>(block.x(block.scale)),
          {},
          block.epsilon,
          block.rows,
          columns,
          block.centres};
}

/// Builds a backward kernel, stage by stage from the block's output to its input.
class Backward {
 public:
  Backward(const BlockSteps& steps, KernelContext& context)
      : steps_(steps), context_(context), block_(context), d_(context.input<float>(0)) {}

  Kernel build() && {
    Out bias = enter();
    if (block_.expand && block_.project) {
      weight_gradient(block_.project, saved(block_.hidden), bias);
      if (!wants_any({0, block_.expand.weight, block_.expand.bias}) && !wants_pre_norm())
        return in_sequence(kernels_);
      bias = output(block_.expand.bias);
      Outlet to{context_.scratch_after<float>(block_.y(block_.hidden))};
      if (block_.gate == Gate::none)
        to = {to.y, {.factor = saved(block_.slope)}, std::exchange(bias, {})};
      input_gradient(block_.project, to);
    }
    if (block_.gate != Gate::none) {
      const Out dz = context_.scratch<float>(2 * block_.rows * block_.hidden_width);
      kernels_.push_back(
          steps_.gate_gradient(block_.rows, block_.hidden_width, d_, saved(block_.slope), dz));
      d_ = dz;
    }
    const Block::Stage& first = block_.expand ? block_.expand : block_.project;
    weight_gradient(first, block_.norm == NormPlace::pre ? saved(block_.inner) : input(0), bias);

    const In residual = block_.residual == 0 ? d_residual_ : In();
    if (wants_pre_norm()) {
      const Out dx = context_.output_or_scratch<float>(0, block_.rows * block_.input_width);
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
    return in_sequence(kernels_);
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
    if (!to.epilogue.is_empty()) to.y = context_.scratch<float>(block_.rows * width);

    const bool makes_pass = to.y || block_.norm == NormPlace::post;
    if (block_.norm == NormPlace::post) {
      const Out d_sum = context_.output_or_scratch<float>(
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
    if (dw && db) {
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
    kernels_.push_back(steps_.product(context_, {block_.rows, in, out, false, !stage.transposed},
                                      d_, input(stage.weight), to));
    d_ = to.y;
  }

  void norm_gradient(int64_t columns, In x, In addend, Out dx, const Outlet& then) {
    kernels_.push_back(steps_.norm_gradient(
        context_, {norm_of(context_, block_, columns), x, d_, addend, dx, output(block_.scale),
                   output(block_.shift), then, block_.residual_scale}));
    d_ = dx;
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

  const BlockSteps& steps_;
  KernelContext& context_;
  BlockLayout block_;
  std::vector<Kernel> kernels_;
  In d_;           // The gradient so far.
  In d_residual_;  // The gradient of the sum with the residual.
};

}  // namespace

Kernel block_forward(const BlockSteps& steps, KernelContext& context) {
  const BlockLayout block(context);
  const auto norm = [&](int64_t columns) {
    RowNorm result = norm_of(context, block, columns);
    result.shift = context.optional_input<float>(block.shift);
    return result;
  };
  const auto product = [&](const Block::Stage& stage) {
    const auto [in, out] = block.widths(stage);
    return Product{block.rows, out, in, false, stage.transposed};
  };
  const auto outlet = [&](const Block::Stage& stage, Out y) {
    return Outlet{y,
                  {.bias = context.optional_input<float>(stage.bias),
                   .random = stage.drops ? context.random() : Buffer<const RandomState>(),
                   .dropout = DropoutRule::of(stage.ratio, stage.stream)}};
  };

  std::vector<Kernel> kernels;
  In h = context.input<float>(0);
  const Out y = context.output_or_scratch<float>(0, block.rows * block.output_width);
  if (block.norm == NormPlace::pre) {
    const Out inner = context.output_or_scratch<float>(block.inner, block.rows * block.input_width);
    kernels.push_back(steps.norm(norm(block.input_width), h, inner));
    h = inner;
  }
  if (block.expand) {
    const int64_t count = block.rows * block.hidden_width;
    const Out hidden = block.project ? context.output_or_scratch<float>(block.hidden, count) : y;
    Outlet to = outlet(block.expand, hidden);
    to.epilogue.activation = block.activation;
    to.epilogue.slope = context.output<float>(block.slope);
    const In w = context.input<float>(block.expand.weight);
    if (block.gate == Gate::none) {
      kernels.push_back(steps.product(context, product(block.expand), h, w, to));
    } else {
      const Out z = context.output_or_scratch<float>(block.slope, 2 * count);
      kernels.push_back(steps.product(context, product(block.expand), h, w,
                                      {z, {.bias = std::exchange(to.epilogue.bias, {})}}));
      kernels.push_back(steps.gate(
          {z, hidden, to.epilogue, block.gate == Gate::first, block.rows, block.hidden_width}));
    }
    h = hidden;
  }
  if (block.project) {
    const bool is_post = block.norm == NormPlace::post;
    const bool saves_sum = is_post && context.node().output(block.inner);
    Outlet to = outlet(block.project, saves_sum ? context.output<float>(block.inner) : y);
    to.epilogue.addend = context.optional_input<float>(block.residual);
    to.epilogue.scale = block.branch_scale;
    to.epilogue.addend_scale = block.residual_scale;
    to.epilogue.mask = context.output<uint8_t>(block.mask);
    const Product p = product(block.project);
    const In w = context.input<float>(block.project.weight);
    kernels.push_back(is_post ? steps.product_and_norm(context, p, h, w, to, norm(p.n), y)
                              : steps.product(context, p, h, w, to));
  }
  return in_sequence(std::move(kernels));
}

Kernel block_backward(const BlockSteps& steps, KernelContext& context) {
  return Backward(steps, context).build();
}

}  // namespace solder
