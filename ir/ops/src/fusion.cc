#include "solder/ir/fusion.h"

#include <algorithm>
#include <numbers>

#include "common.h"

namespace solder {

SizedBody::SizedBody(const Graph& body, std::span<Value* const> arguments)
    : graph_(body.registry()), copies_{{nullptr, nullptr}} {
  if (arguments.size() != body.inputs().size()) fail("its body takes other inputs");
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Tensor* known = arguments[i]->constant();
    copies_[body.inputs()[i]] =
        known ? graph_.add_literal(*known) : graph_.add_input("", arguments[i]->type());
  }
  for (const Node* node : body.nodes()) {
    NodeSpec spec = node->spec();
    for (Value*& input : spec.inputs) {
      const auto [copy, is_new] = copies_.try_emplace(input);
      if (is_new) copy->second = graph_.add_literal(*input->constant());
      input = copy->second;
    }
    for (Value* result : graph_.add_node(std::move(spec))->outputs()) {
      if (result) copies_[node->output(result->slot())] = result;
    }
  }
}

const Value& SizedBody::operator[](const Value& value) const { return *copies_.at(&value); }

namespace ops {
namespace {

/// Than its type and shape, from which the body's types have been inferred already.
bool says_no_more(const Value* argument) {
  return !argument->constant() && !argument->type().contents;
}

Types infer_fusion(const Signature& call) {
  const Graph& body = *call.attributes.as<Fusion>().body;
  std::optional<SizedBody> sized;
  if (!std::ranges::equal(call.inputs, body.inputs(), provably_same, &Value::type, &Value::type) ||
      !std::ranges::all_of(call.inputs, says_no_more))
    sized.emplace(body, call.inputs);
  Types types;
  for (const Graph::Output& output : body.outputs())
    types.push_back((sized ? (*sized)[*output.value] : *output.value).type().without_contents());
  return types;
}

Types infer_formula(const Signature& call) {
  Shape shape;
  for (size_t i = 0; i < call.inputs.size(); ++i) shape = broadcast(shape, call[i].dims());
  Types types;
  for (const Graph::Output& output : call.attributes.as<Formula>().body->outputs())
    types.push_back({output.value->dtype(), shape});
  return types;
}

Types infer_reorder(const Signature& call) {
  Shape shape;
  for (const int64_t axis : permutation(call.attributes, call[0].rank()))
    shape.push_back(call[0].dim(axis));
  return {{call[0].dtype, shape}};
}

Exprs inline_body(const Call& c) {
  return c.x[0].builder().inline_graph(*c.attributes.as<Formula>().body, c.x);
}

Exprs decompose_positions(const Call& c) {
  const int64_t axis = c.attributes.as<attr::Axis>().axis;
  return {along_axis(positions(size_of(c.x[0], axis)), axis, c.x[0].rank())};
}

}  // namespace

void register_for_plans(Registry& registry, OpDef def) {
  def.since = OpDef::kNotStandard;
  def.differentiable = false;
  def.is_for_plans = true;
  register_op(registry, std::move(def));
}

void register_fusion(Registry& registry) {
  const auto add = [&](OpDef def) { register_for_plans(registry, std::move(def)); };
  add({.name = "Fusion",
       .inputs = {"x..."},
       .outputs = {"y..."},
       .infer = infer_fusion,
       .decompose = inline_body});
  add({.name = "Formula",
       .inputs = {"x..."},
       .outputs = {"y..."},
       .infer = infer_formula,
       .decompose = inline_body});
  // 0, 1, ... along an axis of x, shaped to broadcast with it. A kernel needs no memory for them.
  add({.name = "Positions",
       .infer =
           [](const Signature& call) {
             const int64_t axis = wrap_axis(call.attributes.as<attr::Axis>().axis, call[0].rank());
             Shape shape(call[0].rank() - axis, 1);
             shape[0] = call[0].dim(axis);
             return Types{{DType::int64, shape}};
           },
       .decompose = decompose_positions,
       .type_inputs = {0}});
  // Φ(x). A kernel keeps the digits of its lower tail, which this decomposition loses.
  add({.name = "NormalCdf",
       .infer = like_input,
       .decompose =
           [](const Call& c) {
             return Exprs{0.5 * (1 + emit("Erf", {c.x[0] / std::numbers::sqrt2}))};
           },
       .kind = OpKind::map,
       .scalar = Scalar::normal_cdf});
  add({.name = "Reorder",
       .infer = infer_reorder,
       .decompose = [](const Call& c) { return Exprs{emit("Transpose", c.x, c.attributes)}; },
       .moves_data = true});
  add({.name = "FromPanels",
       .infer =
           [](const Signature& call) {
             const auto [columns, transposed] = call.attributes.as<FromPanels>();
             const Dim& depth = call[0].dim(1);
             return Types{
                 {call[0].dtype, transposed ? Shape{columns, depth} : Shape{depth, columns}}};
           },
       .folds = false,
       .moves_data = true});
  add({.name = "Ahead",
       .infer = like_input,
       .decompose = [](const Call& c) { return Exprs{c.x[0]}; },
       .moves_data = true});
  // Whether no kernel has met a bad operand by the time that x is computed. Only a device that
  // reports those at the end of a step can come so far with one.
  add({.name = "Faultless",
       .infer = [](const Signature&) { return Types{{DType::boolean, Shape{}}}; },
       .decompose =
           [](const Call& c) { return Exprs{c.x[0].literal(Tensor::scalar(DType::boolean, 1))}; },
       .type_inputs = {0}});
}

}  // namespace ops
}  // namespace solder
