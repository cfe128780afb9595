// f(x) -> turned_back(f(last(x))). It starts at convolutions and pooling, and goes on through
// whatever reads their results, forward and backward. So a Transpose is left only at a border.
#include <algorithm>
#include <numeric>

#include "lowering/layout/norms.h"
#include "lowering/layout/windows.h"
#include "lowering/sweep.h"
#include "solder/ir/channels.h"
#include "solder/ir/gradient.h"
#include "solder/ir/op_attributes.h"
#include "solder/ir/op_geometry.h"

namespace solder::passes {
namespace {

Ints axes_when_last(Ints axes, int64_t rank) {
  for (int64_t& axis : axes) axis = axis_when_last(axis, rank);
  return axes;
}

Ints first_axes(int64_t count) {
  Ints axes(count);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

bool is_map(const Node& node) {
  const OpDef& def = node.def()->going_forward();
  return def.kind == OpKind::map && def.type_inputs.empty() && !def.streams &&
         (!is_grad(node) || node.inputs().size() == first_input(node) + 1);
}

/// A Swish's own kernel gains nothing on its parts, which join the maps before it.
bool ends_a_region(const Node& node) {
  const Value* x = node.is("Swish") ? last_source(node.input(0)) : nullptr;
  return x && x->producer() && x->producer()->def()->kind == OpKind::map;
}

class LayoutChooser {
 public:
  explicit LayoutChooser(const LoweringTarget& target)
      : target_(target), decomposing_(decompose_composites(target)), norms_(turner_) {}

  static bool concerns(const Node& node) {
    if (is_window(node)) return !node.attributes().has(kChannelsLast);
    return std::ranges::any_of(node.inputs(),
                               [](Value* x) { return last_source(behind_reshapes(x)); });
  }

  std::optional<Exprs> rewrite(Builder& builder, const Node& node, const Node& sized) {
    std::optional<Exprs> results = is_window(node)
                                       ? turn_window(builder, node, sized, turner_, target_)
                                       : norms_.spell(builder, node, sized);
    if (!results) results = cancel(builder, node);
    if (!results && ends_a_region(node)) results = decompose(builder, node);
    if (!results) results = carry_on(builder, node, sized);
    // Its parts may carry on, and what follows must know that before it is taken apart too.
    if (!results &&
        (is_window(node) ? node.def()->decompose != nullptr : decomposing_.concerns(node, true)))
      results = decomposing_.rewrite(builder, node, sized);
    return results;
  }

 private:
  /// A view that undoes another.
  static std::optional<Exprs> cancel(Builder& builder, const Node& node) {
    Value* image = behind_reshapes(node.input(0));
    if (!last_source(image)) return std::nullopt;
    const int64_t rank = image->type().rank();
    if (node.is("Transpose") && image == node.input(0) &&
        permutation(node.attributes(), rank) == channel_order(rank, true))
      return Exprs{builder(last_source(image))};
    const bool has_its_shape =
        node.def()->is_view && node.output() &&
        (provably_same(node.output()->type(), image->type()) ||
         (node.is("Reshape") && node.input(1)->type().contents == image->type().shape));
    if (has_its_shape) return Exprs{builder(image)};
    // A norm of groups may lie between two Reshapes, with its casts.
    if (!node.is("Cast") || image == node.input(0)) return std::nullopt;
    const Expr converted = emit("Cast", {builder(last_source(image))}, node.attributes());
    return Exprs{reshape_like(turned_back(converted), builder(node.input(0)))};
  }

  /// The same op, on its images with their channels last.
  std::optional<Exprs> carry_on(Builder& builder, const Node& node, const Node& sized) {
    const bool takes_many = is_map(node) || node.is("Concat");
    const size_t images = takes_many ? node.inputs().size() : first_input(node) + 1;
    const std::optional<int64_t> rank = rank_if_it_gains(node, sized, images);
    if (!rank) return std::nullopt;
    if (node.def()->kind == OpKind::reduction) return reduce(builder, node, *rank);
    NodeSpec spec = node.spec();
    if (!is_map(node) && !renumber_axes(builder, node, *rank, spec)) return std::nullopt;
    for (Value*& x : std::span(spec.inputs).first(images)) {
      if (x) x = turner_.last(builder(x), *rank).value();
    }
    Exprs results = builder.add(std::move(spec));
    for (Expr& y : results) y = y ? turned_back(y) : y;
    return results;
  }

  /// It gains if no more of its first inputs would have to be copied than otherwise.
  static std::optional<int64_t> rank_if_it_gains(const Node& node, const Node& sized,
                                                 size_t images) {
    std::optional<int64_t> rank;
    int balance = 0;
    for (size_t slot = 0; slot < images; ++slot) {
      const Value* x = node.input(slot);
      if (x && !x->type().shape) return std::nullopt;
      const Value* y = sized.output();
      if (!x || (is_map(node) && (!y || sized.input(slot)->type().shape != y->type().shape)))
        continue;
      if (last_source(x)) rank = x->type().rank();
      balance += last_source(x) ? 1 : (turns_for_free(*x) ? 0 : -1);
    }
    return balance >= 0 ? rank : std::nullopt;
  }

  /// Returns false unless the op goes along axes that it names.
  static bool renumber_axes(Builder& builder, const Node& node, int64_t rank, NodeSpec& spec) {
    const std::string& op = node.def()->going_forward().name;
    const size_t first = first_input(node);
    if (op == "Resize") {
      spec.attributes.set(
          "axes", axes_when_last(
                      node.attributes().as<attr::Resize>().axes.value_or(first_axes(rank)), rank));
      return true;
    }
    if (op == "Slice") {
      const size_t slot = first + 3;
      const Type& starts = node.input(first + 1)->type();
      if (node.input(slot) ? !node.input(slot)->type().ints() : !starts.is_static()) return false;
      const Ints axes = node.input(slot) ? node.input(slot)->type().ints().value_or(Ints())
                                         : first_axes(element_count(starts.sizes()));
      spec.inputs.resize(std::max(spec.inputs.size(), slot + 1));
      spec.inputs[slot] =
          cast(builder(node.input(0)).ints(axes_when_last(axes, rank)), starts.dtype).value();
      return true;
    }
    const bool is_softmax = op == "Softmax" || op == "LogSoftmax";
    const Type* indices = op == "Gather" ? &node.input(first + 1)->type() : nullptr;
    if (!is_softmax && !node.is("Concat") && !node.is("Split") &&
        !(indices && indices->shape && indices->rank() == 1))
      return false;
    const int64_t axis = axis_when_last(node.attributes().as<attr::Axis>().axis, rank);
    spec.attributes.set("axis", axis);
    return !is_softmax || axis == rank - 1;
  }

  std::optional<Exprs> reduce(Builder& builder, const Node& node, int64_t rank) {
    const std::optional<Slots> goes = reduced_axes(signature_of(node));
    if (!goes || node.def()->decompose || std::ranges::count(*goes, true) == 0) return std::nullopt;
    Ints axes = first_axes(rank);
    std::erase_if(axes, [&](int64_t axis) { return !(*goes)[axis]; });
    const bool keeps_channels = !(*goes)[1];
    const bool keeps_places = std::count(goes->begin() + 2, goes->end(), false) > 0;
    const bool keeps_dims = node.attributes().as<attr::Reduce>().keepdims;
    const bool has_to_turn_back = keeps_dims || (keeps_channels && keeps_places);
    Attributes attributes = {{"keepdims", has_to_turn_back}};
    if (keeps_channels && !keeps_places && (node.is("ReduceSum") || node.is("ReduceMean")))
      attributes.set(kSumsDown, 1);
    const Expr x = turner_.last(builder(node.input(0)));
    const Expr y = emit(node.op(), {x, x.ints(axes_when_last(axes, rank))}, attributes);
    if (!has_to_turn_back) return Exprs{y};
    return Exprs{keeps_dims ? turned_back(y) : emit("Squeeze", {turned_back(y), x.ints(axes)})};
  }

  const LoweringTarget& target_;
  LoweringRule decomposing_;
  Turner turner_;
  NormSpeller norms_;
};

}  // namespace

Pass channels_last(const LoweringTarget& target) {
  return lowering_pass_with<LayoutChooser>(
      {.name = "channels_last",
       .summary = "Put the channels last for convolutions, and for all that lies between them",
       .spreads = true},
      target);
}

}  // namespace solder::passes
