// Attention: from nodes to the arguments of its kernels.
#include "solder/ir/gradient.h"
#include "solder/kernels/heads.h"
#include "tensor_cores.h"

namespace solder::cuda {
namespace {

using Part = TiledAttention::Part;

constexpr int64_t kLargestHead = 256;
constexpr int64_t kRowAlignment = 16;

template <class T>
Heads heads_at(Buffer<T> buffer, const HeadLayout& at) {
  return {{const_cast<float*>(buffer.get()), buffer.dtype()}, at.first, at.batch, at.head, at.row};
}

Broadcast broadcast_of(const Term& term) {
  return {typed(term.buffer), term.strides[0], term.strides[1], static_cast<int>(term.strides[2]),
          static_cast<int>(term.strides[3])};
}

/// An operand whose rows are too far apart for a kernel is asked for dense.
Term near_term(KernelContext& context, size_t slot) {
  const Value* x = context.node().input(slot);
  const Ints strides = x ? context.view_of(*x).strides : Ints();
  if (strides.size() < 2 || strides.end()[-2] <= Broadcast::kLongestStride)
    return Term::of(context, slot);
  return {context.input<float>(slot), broadcast_strides(x->type().sizes(), Ints(4))};
}

class MaskOperands {
 public:
  MaskOperands(KernelContext& context, size_t first, float fill, bool fills_last)
      : terms_{near_term(context, first), near_term(context, first + 1),
               near_term(context, first + 2)},
        fill_(fill),
        fills_last_(fills_last) {}

  Masks get() const {
    return {{broadcast_of(terms_[0]), broadcast_of(terms_[1])},
            broadcast_of(terms_[2]),
            fill_,
            fills_last_};
  }

 private:
  Term terms_[3];
  float fill_;
  bool fills_last_;
};

Kernel mask_cover(const Gpu& gpu, KernelContext& context) {
  Shape shape(4, 1);
  for (const Value* mask : context.node().inputs()) {
    if (mask) shape = broadcast(shape, mask->type().dims());
  }
  const Ints sizes = Type{DType::undefined, shape}.sizes();
  const auto is_wide = [](const Value* mask) { return mask && mask->dtype() == DType::float64; };
  if (std::ranges::max(sizes) > Broadcast::kLongestStride ||
      std::ranges::any_of(context.node().inputs(), is_wide))
    return {};
  const auto [fill, fills_last] = context.attributes().as<MaskFill>();
  return gpu.kernel([sizes, masks = MaskOperands(context, 0, fill, fills_last),
                     covers = context.output<Cover>(),
                     tops = context.scratch<float>(sizes[0] * sizes[1] * sizes[2])] {
    const auto size = [&](size_t axis) { return static_cast<int>(sizes[axis]); };
    return FindCovers{masks.get(), tops.get(), covers.get(), size(0), size(1), size(2), size(3)};
  });
}

/// What both directions read.
class AttentionOperands {
 public:
  AttentionOperands(KernelContext& context, const AttentionLayout& a, const TiledAttention& sizes)
      : args_(sizes),
        inputs_{a.operand(context, Attention::q, kRowAlignment),
                a.operand(context, Attention::k, kRowAlignment),
                a.operand(context, Attention::v, kRowAlignment)},
        masks_(context, a.first + Attention::bias, a.settings.fill, a.settings.fills_last),
        covers_(Term::of(context, a.first + Attention::cover)) {
    if (a.settings.ratio == 0) return;
    random_ = context.random();
    kept_ = context.scratch<uint64_t>(sizes.padded_rows() * tiles_in(sizes.keys));
  }

  TiledAttention get() const {
    TiledAttention a = args_;
    a.q = heads_at(inputs_[0].buffer, inputs_[0].layout);
    a.k = heads_at(inputs_[1].buffer, inputs_[1].layout);
    a.v = heads_at(inputs_[2].buffer, inputs_[2].layout);
    a.masks = masks_.get();
    a.covers = broadcast_of(covers_);
    a.random = random_.get();
    a.kept = kept_.get();
    return a;
  }

 private:
  TiledAttention args_;
  HeadOperand inputs_[3];
  MaskOperands masks_;
  Term covers_;
  Buffer<const RandomState> random_;
  Buffer<uint64_t> kept_;
};

/// Enough to fill the GPU, if each still has a few tiles of keys.
int splits_for(const Gpu& gpu, const TiledAttention& a) {
  const int64_t room = int64_t{2} * gpu.model().multiprocessors / a.blocks(Part::forward);
  return static_cast<int>(std::max<int64_t>(1, std::min<int64_t>(room, tiles_in(a.keys) / 2)));
}

Kernel attention_forward(const Gpu& gpu, KernelContext& context, const AttentionLayout& layout,
                         TiledAttention sizes) {
  if (!fit_shared_memory(gpu, sizes, Part::forward)) return {};
  sizes.splits = splits_for(gpu, sizes);
  context.add_flops(layout.flops(layout.size + layout.value_size));
  const Out partial =
      sizes.splits > 1
          ? context.scratch<float>(sizes.splits * sizes.rows() * (sizes.value_size + 2))
          : Out();
  return [&gpu, partial, operands = AttentionOperands(context, layout, sizes),
          y = context.output<float>(), rows = layout.y,
          statistics = context.output<float>(Attention::statistics)] {
    TiledAttention a = operands.get();
    a.y = heads_at(y, rows);
    a.statistics = statistics.get();
    a.partial = partial.get();
    launch(gpu.stream(), a, Part::forward);
  };
}

/// The kernel sums over the batch and the heads. If the bias has one row or one column, a second
/// launch sums over those.
std::function<void(TiledAttention)> bias_gradient(const Gpu& gpu, KernelContext& context,
                                                  size_t slot, const TiledAttention& all) {
  Ints sizes = context.output_sizes(slot);
  sizes.insert(sizes.begin(), 4 - sizes.size(), 1);
  const Ints full = {sizes[0], sizes[1], all.queries, all.keys};
  const Ints strides = dense_strides(full);
  const Out result = context.output<float>(slot);
  const Out unsummed = sizes == full ? result : context.scratch<float>(element_count(full));
  const AxisSplit sums =
      AxisSplit::of(full, sizes[2] == full[2] ? 3 : 2, sizes[3] == full[3] ? 3 : 4);
  return [=, &gpu](TiledAttention a) {
    a.dbias = heads_at(unsummed, {.batch = strides[0], .head = strides[1], .row = strides[2]});
    a.bias_batch = static_cast<int>(sizes[0]);
    a.bias_heads = static_cast<int>(sizes[1]);
    fit_shared_memory(gpu, a, Part::bias);
    launch(gpu.stream(), a, Part::bias);
    if (unsummed != result)
      launch(gpu.stream(),
             Sum{typed(unsummed), typed(result), nullptr, sums.outer, sums.length, sums.inner});
  };
}

Kernel attention_backward(const Gpu& gpu, KernelContext& context, const AttentionLayout& layout,
                          TiledAttention sizes) {
  const GradLayout slots = GradLayout::of(context.node());
  if (!context.node().input(slots.y(Attention::statistics)) ||
      !fit_shared_memory(gpu, sizes, Part::keys))
    return {};
  context.add_flops(layout.flops(4 * layout.size + 3 * layout.value_size));
  std::array<Out, 3> gradients;
  for (size_t which = 0; which < gradients.size(); ++which)
    gradients[which] = context.output<float>(layout.slots[which]);
  std::vector<std::function<void(TiledAttention)>> of_biases;
  for (const size_t slot : {Attention::bias, Attention::second_bias}) {
    if (context.node().output(slot)) of_biases.push_back(bias_gradient(gpu, context, slot, sizes));
  }
  return [=, &gpu, operands = AttentionOperands(context, layout, sizes),
          dy = context.input<float>(0), y = context.input<float>(slots.y()),
          statistics = context.input<float>(slots.y(Attention::statistics)),
          lines = context.scratch<QueryLine>(sizes.padded_rows())] {
    TiledAttention a = operands.get();
    a.y = heads_at(y, layout.y);
    a.dy = heads_at(dy, layout.y);
    a.dq = heads_at(gradients[Attention::q], layout.dense[Attention::q]);
    a.dk = heads_at(gradients[Attention::k], layout.dense[Attention::k]);
    a.dv = heads_at(gradients[Attention::v], layout.dense[Attention::v]);
    a.statistics = const_cast<float*>(statistics.get());
    a.lines = lines.get();
    launch(gpu.stream(), a, Part::queries);
    if (a.dk.x || a.dv.x) launch(gpu.stream(), a, Part::keys);
    for (const auto& launch_for_bias : of_biases) launch_for_bias(a);
  };
}

Kernel attention(const Gpu& gpu, TensorCores& cores, KernelContext& context) {
  const std::optional<AttentionLayout> found = AttentionLayout::of(context);
  if (!found) return {};
  const AttentionLayout& a = *found;
  if (std::max(a.size, a.value_size) > kLargestHead ||
      std::max({a.batch, a.heads, a.queries, a.keys}) > Broadcast::kLongestStride ||
      a.heads * a.queries > INT32_MAX)
    return {};
  const auto narrowed = [](int64_t size) { return static_cast<int>(size); };
  TiledAttention sizes{.dropout = a.dropout,
                       .batch = narrowed(a.batch),
                       .heads = narrowed(a.heads),
                       .kv_heads = narrowed(a.kv_heads),
                       .queries = narrowed(a.queries),
                       .keys = narrowed(a.keys),
                       .size = narrowed(a.size),
                       .value_size = narrowed(a.value_size),
                       .scale = a.settings.scale,
                       .score_type = a.score_type,
                       .guards_nan = a.settings.guards_nan};
  sizes.cores = cores.choose(context.input_type(a.first).dtype, sizes);
  return (is_grad(context.node()) ? attention_backward : attention_forward)(gpu, context, a, sizes);
}

}  // namespace

void add_attention_kernels(const Kernels& kernels, const Gpu& gpu,
                           std::function<void(const std::string&)> warn) {
  const auto tiled = [cores = std::make_shared<TensorCores>(gpu, std::move(warn))](
                         const Gpu& own, KernelContext& context) {
    return attention(own, *cores, context);
  };
  kernels.add_real("TiledAttention", tiled);
  kernels.add_real("TiledAttentionGrad", tiled);
  kernels.add("MaskCover", mask_cover);
}

}  // namespace solder::cuda
