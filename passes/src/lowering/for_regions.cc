// Other spellings of a few ops, for a device whose regions compute them.
#include <map>

#include "lowering/sweep.h"
#include "solder/ir/gradient.h"
#include "solder/ir/op_attributes.h"
#include "solder/ir/op_geometry.h"

namespace solder::passes {
namespace {

/// A cross-entropy's own decomposition picks and scatters, which takes its scores through memory
/// several times. This compares each class with the label.
struct Classification {
  Expr shifted, exponentials, sum;  // The sum keeps its axis.
  Expr is_label, is_ignored, weight;
  std::string reduction;

  Classification(Expr scores, Expr labels, Expr weights, const attr::CrossEntropy& settings)
      : reduction(settings.reduction) {
    labels = cast(labels, DType::int64);
    if (settings.ignore_index) {
      is_ignored = emit("Equal", {labels, labels.literal(Tensor::ints({*settings.ignore_index}))});
      labels = where(is_ignored, labels.scalar(0), labels);
    }
    // Picking a label from all classes refuses one that is none, and counts a negative one back.
    const Expr count = emit("Squeeze", {sizes_of(scores, 1, 2)});
    labels = emit("Gather", {emit("Range", {labels.scalar(0), count, labels.scalar(1)}), labels});
    is_label = emit("Equal", {emit("Positions", {scores}, {{"axis", 1}}), unsqueeze(labels, {1})});
    weight = counted(weights ? emit("Gather", {weights, labels})
                             : emit("Expand", {scores.scalar(1), shape_of(labels)}));
    shifted = scores - over_classes("ReduceMax", scores);
    exponentials = emit("Exp", {shifted});
    sum = over_classes("ReduceSum", exponentials);
  }

  static Expr over_classes(const char* op, Expr x) { return emit(op, {x, x.ints({1})}); }
  static Expr total(Expr x) { return emit("ReduceSum", {x}, {{"keepdims", 0}}); }
  Expr counted(Expr x) const { return is_ignored ? where(is_ignored, x.scalar(0), x) : x; }

  Expr loss() const {
    const Expr picked = over_classes("ReduceSum", where(is_label, shifted, shifted.scalar(0)));
    const Expr surprise = emit("Squeeze", {emit("Log", {sum}) - picked, sum.ints({1})});
    const Expr losses = counted(surprise) * weight;
    if (reduction == "none") return losses;
    return reduction == "sum" ? total(losses) : total(losses) / total(weight);
  }

  Expr gradient(Expr dy) const {
    const Expr factor = counted((reduction == "mean" ? dy / total(weight) : dy) * weight);
    return (exponentials * (1 / sum) - cast(is_label, DType::float32)) * unsqueeze(factor, {1});
  }
};

std::optional<Exprs> spell_cross_entropy(Builder& builder, const Node& node, const Node& sized) {
  const Exprs x = builder(node.inputs());
  const size_t first = first_input(node);
  const auto settings = node.attributes().as<attr::CrossEntropy>();
  const bool is_plain =
      !is_grad(node) || (x[0] && !x[GradLayout::dy(1)] && !node.output(1) && !node.output(2));
  const bool is_known =
      settings.reduction == "none" || settings.reduction == "sum" || settings.reduction == "mean";
  if (!is_plain || !is_known || x[first]->dtype() != DType::float32 || !x[first].type().shape ||
      element_count(sized.input(first)->type().sizes()) == 0)
    return std::nullopt;
  const Classification c(x[first], x[first + 1], builder(node.input(first + 2)), settings);
  if (is_grad(node)) return Exprs{c.gradient(x[0])};
  return Exprs{c.loss(), c.shifted - emit("Log", {c.sum})};
}

Exprs for_kernels(const Node& node, Exprs x) {
  x.resize(node.def()->inputs.size());
  Attributes attributes = node.attributes();
  attributes.set(kForKernels, 1);
  return node.def()->decompose({x, attributes, Slots(node.def()->outputs.size(), true)});
}

std::optional<Exprs> slice_for_pick(Builder& builder, const Node& node, const Node& /*sized*/) {
  const Expr x = builder(node.input(0));
  const int64_t axis = node.attributes().as<attr::Axis>().axis;
  if (!x.type().shape || !x.type().dim(axis).is_static()) return std::nullopt;
  const int64_t size = x.type().dim(axis).value();
  const int64_t index = node.input(1)->constant()->int_at(0);
  if (index < -size || index >= size) return std::nullopt;
  const int64_t first = index < 0 ? index + size : index;
  return Exprs{emit("Squeeze", {slice(x, axis, first, first + 1), x.ints({axis})})};
}

/// An optimizer's op on single elements, with its input `applies`.
std::shared_ptr<const Graph> formula_of(const Node& node, const Exprs& inputs) {
  auto body = std::make_shared<Graph>(inputs[0].builder().graph().registry());
  Builder builder(*body);
  Exprs x;
  for (const Expr& input : inputs)
    x.push_back(builder(
        body->add_input(operand_name(node.def()->inputs, x.size()), {input->dtype(), Shape{}})));
  for (const Expr& y : for_kernels(node, x))
    body->add_output(operand_name(node.def()->outputs, body->outputs().size()), y.value());
  return body;
}

bool is_plain_update(const Node& node) {
  if ((!node.is("SGD") && !node.is("AdamW")) || node.input(0)->dtype() != DType::float32)
    return false;
  const attr::AdamW settings = node.is("SGD") ? attr::AdamW() : node.attributes().as<attr::AdamW>();
  return settings.beta1 >= 0 && settings.beta2 >= 0;
}

}  // namespace

LoweringRule cross_entropy_by_rows() {
  return {.name = "cross_entropy_by_rows",
          .summary = "Spell a cross-entropy and its gradient so that one region takes both",
          .concerns =
              [](const Node& node, bool) {
                return node.is("SoftmaxCrossEntropyLoss") || node.is("SoftmaxCrossEntropyLossGrad");
              },
          .rewrite = spell_cross_entropy};
}

LoweringRule picks_as_views() {
  return {.name = "picks_as_views",
          .summary = "Read a Gather of one constant index where it lies",
          .concerns =
              [](const Node& node, bool) {
                const Tensor* index = node.is("Gather") ? node.input(1)->constant() : nullptr;
                return index && index->sizes().empty() && is_integral(index->dtype()) &&
                       is_float(node.input(0)->dtype());
              },
          .rewrite = slice_for_pick};
}

LoweringRule updates_as_formulas() {
  const auto bodies = std::make_shared<std::map<std::string, std::shared_ptr<const Graph>>>();
  return {.name = "updates_as_formulas",
          .summary =
              "Make an optimizer's update one map, which does nothing in a step that met a fault",
          .concerns = [](const Node& node, bool) { return is_plain_update(node); },
          .rewrite =
              [bodies](Builder& builder, const Node& node, const Node&) {
                Exprs x = builder(node.inputs());
                x.resize(node.def()->inputs.size());
                const Expr is_faultless = emit("Faultless", {x[1]});
                x.back() = x.back() ? emit("And", {x.back(), is_faultless}) : is_faultless;
                std::shared_ptr<const Graph>& body = (*bodies)[call_text(node)];
                if (!body) body = formula_of(node, x);
                return emit("Formula", x, {{"body", body}}, Slots(body->outputs().size(), true));
              }};
}

Exprs decompose_for_regions(Builder& builder, const Node& node) {
  const Value* x = node.input(0);
  const bool has_better_parts =
      (node.is("Gelu") || node.is("GeluGrad") || node.is("LayerNormalization")) && x &&
      x->dtype() == DType::float32;
  const bool rounds = node.def()->going_forward().name == "Fp8Linear" && x && x->type().shape;
  return has_better_parts || rounds ? for_kernels(node, builder(node.inputs()))
                                    : decompose(builder, node);
}

}  // namespace solder::passes
