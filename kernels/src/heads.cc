#include "solder/kernels/heads.h"

#include <algorithm>

#include "solder/ir/gradient.h"
#include "solder/ir/op_geometry.h"

namespace solder {
namespace {

Ints with_four_axes(Ints numbers, int64_t filler) {
  numbers.insert(numbers.begin(), 4 - numbers.size(), filler);
  return numbers;
}

/// [batch, heads, length, size], from that or, with `heads`, from [batch, length, heads·size].
Ints sizes_by_head(const Ints& sizes, int64_t heads) {
  if (sizes.size() != 3 || heads < 1) return with_four_axes(sizes, 1);
  return {sizes[0], heads, sizes[1], sizes[2] / heads};
}

HeadLayout layout_by_head(const Ints& sizes, const Ints& strides, int64_t heads) {
  if (sizes.size() == 3 && heads > 0)
    return {.batch = strides[0], .head = sizes[2] / heads, .row = strides[1]};
  const Ints all = with_four_axes(strides, 0);
  return {.batch = all[0], .head = all[1], .row = all[2]};
}

HeadLayout dense_by_head(const Ints& sizes, int64_t heads) {
  return layout_by_head(sizes, dense_strides(sizes), heads);
}

bool has_dense_rows(const View& view, DType dtype, int64_t alignment) {
  const auto is_aligned = [&](int64_t count) {
    return count >= 0 && count * bits(dtype) / 8 % alignment == 0;
  };
  return view.strides.back() == 1 && is_aligned(view.offset) &&
         std::all_of(view.strides.begin(), view.strides.end() - 1, is_aligned);
}

HeadOperand head_operand(KernelContext& context, size_t slot, int64_t heads, int64_t alignment) {
  const Value& x = *context.node().input(slot);
  const Ints sizes = x.type().sizes();
  const View view = context.view_of(x);
  if (!has_dense_rows(view, x.dtype(), alignment))
    return {context.input<float>(slot), dense_by_head(sizes, heads)};
  return {context.view_input<float>(x), layout_by_head(sizes, view.strides, heads)};
}

bool broadcasts_to(const Value* term, const Ints& sizes) {
  return !term || to_ints(broadcast(term->type().dims(), to_shape(sizes))) == sizes;
}

/// The number of heads by which an operand of rank 3 is taken apart.
int64_t heads_in(const AttentionLayout& a, size_t which) {
  if (a.slots[Attention::k] == Attention::q) return a.settings.heads + 2 * a.settings.kv_heads;
  return which == Attention::q ? a.settings.heads : a.settings.kv_heads;
}

}  // namespace

Term Term::of(KernelContext& context, size_t slot) {
  const Value* x = context.node().input(slot);
  if (!x) return {};
  const Ints sizes = with_four_axes(x->type().sizes(), 1);
  Ints strides = with_four_axes(context.view_of(*x).strides, 0);
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] == 1) strides[axis] = 0;
  }
  if (strides.back() <= 1 && std::ranges::min(strides) >= 0)
    return {context.view_input<float>(*x), strides};
  return {context.input<float>(slot), broadcast_strides(sizes, sizes)};
}

std::optional<AttentionLayout> AttentionLayout::of(const KernelContext& context) {
  const Node& node = context.node();
  AttentionLayout a{.settings = Attention::of(node.attributes()),
                    .score_type = solder::score_type(node.attributes()),
                    .first = first_input(node)};
  const bool is_packed = !node.input(a.first + Attention::k);
  if (is_packed) a.slots.fill(Attention::q);
  std::array<Ints, 3> sizes;
  for (size_t which = 0; which < sizes.size(); ++which) {
    const Ints given = context.input_sizes(a.first + a.slots[which]);
    sizes[which] = sizes_by_head(given, heads_in(a, which));
    a.dense[which] = dense_by_head(given, heads_in(a, which));
  }
  auto& [q, k, v] = sizes;
  if (is_packed) {
    q[1] = a.settings.heads;
    k[1] = v[1] = a.settings.kv_heads;
    a.dense[Attention::k].first = q[1] * q[3];
    a.dense[Attention::v].first = (q[1] + k[1]) * q[3];
  }
  std::tie(a.batch, a.heads, a.queries, a.size) = std::tie(q[0], q[1], q[2], q[3]);
  std::tie(a.kv_heads, a.keys, a.value_size) = std::tie(k[1], k[2], v[3]);
  if (element_count(q) == 0 || element_count(v) == 0 || k != Ints{q[0], v[1], v[2], q[3]} ||
      v[0] != q[0] || a.heads % a.kv_heads != 0)
    return std::nullopt;
  const Ints scores = {a.batch, a.heads, a.queries, a.keys};
  for (const size_t slot : {Attention::bias, Attention::second_bias, Attention::keep}) {
    if (!broadcasts_to(node.input(a.first + slot), scores)) return std::nullopt;
  }
  a.y = dense_by_head(a.settings.merges_heads ? Ints{a.batch, a.queries, a.heads * a.value_size}
                                              : Ints{a.batch, a.heads, a.queries, a.value_size},
                      a.heads);
  a.dropout = DropoutRule::of(a.settings.ratio, a.settings.stream)
                  .within(context.shard(), element_count(scores));
  return a;
}

HeadOperand AttentionLayout::operand(KernelContext& context, size_t which,
                                     int64_t alignment) const {
  HeadOperand x = head_operand(context, first + slots[which], heads_in(*this, which), alignment);
  x.layout.first = dense[which].first;
  return x;
}

double AttentionLayout::flops(int64_t depth) const {
  return 2 * static_cast<double>(batch * heads * queries) * static_cast<double>(keys * depth);
}

std::optional<RotaryLayout> RotaryLayout::of(KernelContext& context) {
  const Node& node = context.node();
  const size_t first = first_input(node);
  const auto [is_interleaved, heads] = node.attributes().as<Rotary>();
  const Ints given = context.input_sizes(first);
  if (given.size() > 4 || !node.output() || node.outputs().size() > 1) return std::nullopt;
  const Ints sizes = sizes_by_head(given, heads);
  if (!broadcasts_to(node.input(first + 1), sizes) || !broadcasts_to(node.input(first + 2), sizes))
    return std::nullopt;
  const bool is_backward = is_grad(node);
  RotaryLayout result{.sizes = sizes,
                      .from = head_operand(context, 0, is_backward ? 0 : heads, 1),
                      .result = context.output<float>(),
                      .to = is_backward ? dense_by_head(given, heads) : dense_by_head(sizes, 0),
                      .cos = Term::of(context, first + 1),
                      .sin = Term::of(context, first + 2),
                      .is_interleaved = is_interleaved,
                      .is_backward = is_backward};
  if (result.cos.strides.back() == 0 || result.sin.strides.back() == 0) return std::nullopt;
  return result;
}

}  // namespace solder
