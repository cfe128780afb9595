#include "lowering/layout/windows.h"

#include <algorithm>

#include "lowering/sweep.h"
#include "solder/ir/channels.h"
#include "solder/ir/gradient.h"
#include "solder/ir/op_geometry.h"
#include "solder/kernels/filter.h"

namespace solder::passes {
namespace {

enum class Part : uint8_t { image, weight, bias };

/// Of an input of the forward op, or of its gradient.
Part part_at(const Node& node, size_t slot) {
  const std::string name = operand_name(node.def()->going_forward().inputs, slot);
  return name == "w" ? Part::weight : (name == "b" ? Part::bias : Part::image);
}
Part part_of_input(const Node& node, size_t slot) {
  return slot < first_input(node) ? Part::image : part_at(node, slot - first_input(node));
}
Part part_of_output(const Node& node, size_t slot) {
  return is_grad(node) ? part_at(node, slot) : Part::image;
}

class WindowTurner {
 public:
  WindowTurner(const Node& node, Turner& turner, ChannelsLast wanted)
      : node_(node),
        turner_(turner),
        turns_weight_(wanted == ChannelsLast::images_and_weights && !is_filter(node)),
        attributes_(node.attributes()) {
    attributes_.set(kChannelsLast, 1);
    if (turns_weight_) attributes_.set(kWeightsLast, 1);
  }

  /// `x` stands for the node's inputs.
  Exprs results(Exprs x) {
    const size_t first = first_input(node_);
    const int64_t rank = x[first].rank();
    if (is_grad(node_)) std::fill(x.begin() + 1, x.begin() + static_cast<ptrdiff_t>(first), Expr());
    for (size_t slot = 0; slot < x.size(); ++slot) {
      const Part part = part_of_input(node_, slot);
      if (x[slot] && part == Part::image) x[slot] = turner_.last(x[slot], rank);
      if (part == Part::weight && turns_weight_) x[slot] = turner_.weight(x[slot], true);
    }
    Exprs y = is_grad(node_) ? backward(std::move(x)) : forward(std::move(x));
    for (size_t slot = 0; slot < y.size(); ++slot) {
      const Part part = part_of_output(node_, slot);
      if (y[slot] && part == Part::image) y[slot] = turned_back(y[slot]);
      if (y[slot] && part == Part::weight && turns_weight_)
        y[slot] = turner_.weight(y[slot], false);
    }
    return y;
  }

 private:
  /// A library's transposed convolution is an input's gradient, which has no bias.
  Exprs forward(Exprs x) const {
    const bool adds_later = node_.is("ConvTranspose") && node_.input(2) && turns_weight_;
    const Expr bias = adds_later ? std::exchange(x[2], {}) : Expr();
    Exprs y = emit(node_.op(), x, attributes_, node_.spec().outputs);
    if (bias) y[0] = y[0] + bias;
    return y;
  }

  Exprs backward(Exprs x) {
    if (node_.is("MaxPoolGrad")) {
      attributes_.set("storage_order", 0);
      x[kPlacesOfMaxima] = emit("MaxPool", {x[first_input(node_)]}, attributes_, {true, true})[1];
    }
    Slots wanted = node_.spec().outputs;
    wanted.resize(std::min<size_t>(wanted.size(), 2));
    Exprs dx =
        std::ranges::count(wanted, true) > 0 ? emit(node_.op(), x, attributes_, wanted) : Exprs(2);
    if (!node_.output(2)) return dx;
    Ints summed = spatial_axes(x[0].rank());
    summed.push_back(0);
    dx.push_back(emit("ReduceSum", {x[0], x[0].ints(summed)}, {{"keepdims", 0}}));
    return dx;
  }

  const Node& node_;
  Turner& turner_;
  bool turns_weight_;
  Attributes attributes_;
};

bool has_kernels_when_turned(const Node& sized, const Registry& registry,
                             const LoweringTarget& target) {
  Graph trial(registry);
  Builder builder(trial);
  Exprs inputs;
  for (const Value* x : sized.inputs())
    inputs.push_back(builder(x ? trial.add_input("", x->type()) : nullptr));
  Turner turner;
  WindowTurner(sized, turner, target.channels_last).results(inputs);
  return std::ranges::all_of(builder.added(), [&](const Node* node) {
    return !is_window(*node) || target.has_kernel(*node);
  });
}

}  // namespace

bool is_window(const Node& node) { return node.def()->going_forward().kind == OpKind::window; }

std::optional<Exprs> turn_window(Builder& builder, const Node& node, const Node& sized,
                                 Turner& turner, const LoweringTarget& target) {
  const auto has_rank = [](const Value* x) { return !x || x->type().shape; };
  if (!node.input(0) || !std::ranges::all_of(node.inputs(), has_rank)) return std::nullopt;
  const auto is_turned = [&](size_t slot) { return transposed_from_last(*node.input(slot)); };
  // A kernel for the channels first does too little work to pay for two transpositions.
  const bool gains = is_turned(0) || is_turned(first_input(node)) || !target.has_kernel(sized);
  if (!gains || !has_kernels_when_turned(sized, builder.graph().registry(), target))
    return std::nullopt;
  return WindowTurner(node, turner, target.channels_last).results(builder(node.inputs()));
}

Exprs with_channels_first(Builder& builder, const Node& node) {
  const bool turns_weight = node.attributes().has(kWeightsLast);
  const auto turn = [&](Expr x, Part part, bool to_last) {
    const bool turns = part == Part::image || (part == Part::weight && turns_weight);
    if (!x || !turns) return x;
    // An operand of a lower rank has one element.
    return x.rank() < 3 ? x : transpose(x, channel_order(x.rank(), to_last));
  };
  Exprs x = builder(node.inputs());
  for (size_t slot = 0; slot < x.size(); ++slot)
    x[slot] = turn(x[slot], part_of_input(node, slot), false);
  Attributes attributes = node.attributes();
  attributes.erase(kChannelsLast);
  attributes.erase(kWeightsLast);
  Exprs y = emit(node.op(), x, attributes, node.spec().outputs);
  for (size_t slot = 0; slot < y.size(); ++slot)
    y[slot] = turn(y[slot], part_of_output(node, slot), true);
  return y;
}

}  // namespace solder::passes
