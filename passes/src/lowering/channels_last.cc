// f(x) -> to_first(f(to_last(x))), for convolutions, pooling and the maps between them. Each
// transposition is a view, so a pair of them costs nothing.
#include <algorithm>
#include <numeric>

#include "lowering/sweep.h"
#include "solder/ir/op_geometry.h"

namespace solder::passes {
namespace {

/// The permutation that puts the channels last, or else back.
Ints channel_order(int64_t rank, bool to_last) {
  Ints order(rank);
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin() + 1, to_last ? order.begin() + 2 : order.end() - 1, order.end());
  return order;
}

/// The value with the channels last that `x` was transposed from, or null.
Value* source_with_channels_last(const Value* x) {
  const Node* producer = x ? x->producer() : nullptr;
  const bool is_such = producer && producer->is("Transpose") && x->type().shape &&
                       x->type().rank() > 2 &&
                       permutation(producer->attributes(), x->type().rank()) ==
                           channel_order(x->type().rank(), false);
  return is_such ? producer->input(0) : nullptr;
}

bool is_image_operand(const Node& node, size_t slot) {
  if (!node.input(slot) || node.input(slot)->type().rank() == 0) return false;
  const std::string name = operand_name(node.def()->inputs, slot);
  return node.def()->kind == OpKind::map || (name != "w" && name != "b");
}

/// The op on `inputs`, which stand for `node`'s own, in the other layout.
Expr in_other_layout(const Node& node, const Exprs& inputs, bool to_last) {
  const int64_t rank = node.output()->type().rank();
  NodeSpec spec = node.spec();
  for (size_t slot = 0; slot < inputs.size(); ++slot) {
    Expr x = inputs[slot];
    if (is_image_operand(node, slot)) {
      Ints missing(rank - x.rank());
      std::iota(missing.begin(), missing.end(), 0);
      Value* ready = to_last && missing.empty() ? source_with_channels_last(x.value()) : nullptr;
      x = ready ? x.builder()(ready)
                : transpose(unsqueeze(x, missing), channel_order(rank, to_last));
    }
    spec.inputs[slot] = x.value();
  }
  spec.attributes.erase(kChannelsLast);
  if (to_last && node.def()->kind == OpKind::window) spec.attributes.set(kChannelsLast, 1);
  return inputs[0].builder().add(std::move(spec))[0];
}

Exprs through_other_layout(Builder& builder, const Node& node, bool to_last) {
  const Expr result = in_other_layout(node, builder(node.inputs()), to_last);
  return {transpose(result, channel_order(result.rank(), !to_last))};
}

bool has_kernel_with_channels_last(const Node& sized, const Registry& registry,
                                   const LoweringTarget& target) {
  Graph trial(registry);
  Builder builder(trial);
  Exprs inputs;
  for (const Value* x : sized.inputs())
    inputs.push_back(builder(x ? trial.add_input("", x->type()) : nullptr));
  return target.has_kernel(*in_other_layout(sized, inputs, true)->producer());
}

/// Whether each operand that is as large as the result has its channels last already.
bool follows_a_window(const Node& node, const Node& sized) {
  bool any = false;
  for (size_t slot = 0; slot < node.inputs().size(); ++slot) {
    if (!node.input(slot) || !provably_same(sized.input(slot)->type(), sized.output()->type()))
      continue;
    if (!source_with_channels_last(node.input(slot))) return false;
    any = true;
  }
  return any;
}

}  // namespace

LoweringRule channels_last(const LoweringTarget& target) {
  const auto concerns = [](const Node& node, bool is_new) {
    const OpDef& def = *node.def();
    if (is_new || !node.output() || node.output(1) || node.output()->dtype() != DType::float32)
      return false;
    if (def.kind == OpKind::window) return !node.attributes().has(kChannelsLast);
    return def.kind == OpKind::map && def.type_inputs.empty() &&
           std::ranges::any_of(node.inputs(), source_with_channels_last);
  };
  const auto rewrite = [target](Builder& builder, const Node& node,
                                const Node& sized) -> std::optional<Exprs> {
    // A kernel for the channels first does too little work to pay for two transpositions.
    const bool gains =
        node.def()->kind == OpKind::map
            ? follows_a_window(node, sized)
            : (source_with_channels_last(node.input(0)) || !target.has_kernel(sized)) &&
                  has_kernel_with_channels_last(sized, builder.graph().registry(), target);
    if (!gains) return std::nullopt;
    return through_other_layout(builder, node, true);
  };
  return {.name = "channels_last",
          .summary = "Put the channels last for convolutions, pooling and the maps between them",
          .concerns = concerns,
          .rewrite = rewrite};
}

Exprs with_channels_first(Builder& builder, const Node& node) {
  return through_other_layout(builder, node, false);
}

}  // namespace solder::passes
