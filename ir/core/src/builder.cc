#include "solder/ir/builder.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

namespace solder {

Value* Expr::operator->() const {
  if (!value_) fail("a required operand is missing");
  return value_;
}

Builder& Expr::builder() const {
  if (!builder_) fail("a required operand is missing");
  return *builder_;
}

Expr Expr::literal(Tensor tensor) const {
  return builder()(builder().graph().add_literal(std::move(tensor)));
}

Expr Expr::scalar(double number) const { return literal(Tensor::scalar(type().dtype, number)); }
Expr Expr::ints(const Ints& numbers) const { return literal(Tensor::ints(numbers)); }

Exprs Builder::operator()(const Values& values) {
  Exprs exprs;
  for (Value* value : values) exprs.emplace_back(*this, value);
  return exprs;
}

Exprs Builder::add(NodeSpec spec) {
  Node* node = graph_->add_node(std::move(spec));
  if (hook_) {
    if (std::optional<Exprs> results = hook_(*this, *node)) {
      results->resize(node->outputs().size());
      graph_->erase(node);
      return *std::move(results);
    }
  }
  added_.push_back(node);
  return (*this)(node->outputs());
}

Expr Builder::add_foreign(NodeSpec spec, Foreign foreign, Type type) {
  const Node* node =
      added_.emplace_back(graph_->add_foreign_node(std::move(spec), std::move(foreign)));
  graph_->set_type(node->output(), std::move(type));
  return (*this)(node->output());
}

Exprs Builder::inline_graph(const Graph& body, const Exprs& arguments) {
  std::unordered_map<const Value*, Value*> copies{{nullptr, nullptr}};
  for (size_t i = 0; i < body.inputs().size(); ++i) {
    copies[body.inputs()[i]] = arguments.at(i).value();
  }
  const auto copy_of = [&](const Value* value) {
    const auto [entry, is_new] = copies.try_emplace(value);
    if (is_new && !value->constant()) fail("{} is stored in an unsupported form", *value);
    if (is_new) entry->second = graph_->add_literal(*value->constant());
    return entry->second;
  };
  for (const Node* node : body.nodes()) {
    if (!node->def()) fail("{} is not supported", *node);
    NodeSpec spec = node->spec();
    std::ranges::transform(spec.inputs, spec.inputs.begin(), copy_of);
    if (spec.name.empty() && node->output()) spec.name = node->output()->name();
    const Exprs results = add(std::move(spec));
    for (const Value* output : node->outputs()) {
      if (output) copies[output] = results[output->slot()].value();
    }
  }
  Exprs results;
  for (const auto& output : body.outputs()) results.emplace_back(*this, copy_of(output.value));
  return results;
}

Values values_of(const Exprs& exprs) {
  Values values(exprs.size());
  std::ranges::transform(exprs, values.begin(), &Expr::value);
  return values;
}

Exprs emit(std::string op, const Exprs& inputs, Attributes attributes, Slots outputs) {
  const auto present = std::ranges::find_if(inputs, &Expr::value);
  if (present == inputs.end()) fail("{} has no inputs", op);
  return present->builder().add(
      {std::move(op), values_of(inputs), std::move(attributes), std::move(outputs)});
}

Expr emit(std::string op, const Exprs& inputs, Attributes attributes) {
  return emit(std::move(op), inputs, std::move(attributes), {true})[0];
}

Expr operator-(Expr a) { return emit("Neg", {a}); }
Expr operator+(Expr a, Expr b) { return emit("Add", {a, b}); }
Expr operator-(Expr a, Expr b) { return emit("Sub", {a, b}); }
Expr operator*(Expr a, Expr b) { return emit("Mul", {a, b}); }
Expr operator/(Expr a, Expr b) { return emit("Div", {a, b}); }

Expr cast(Expr x, DType dtype) {
  return x->dtype() == dtype ? x : emit("Cast", {x}, {{"to", static_cast<int>(dtype)}});
}

Expr where(Expr test, Expr yes, Expr no) { return emit("Where", {test, yes, no}); }

Expr shape_of(Expr x) { return emit("Shape", {x}); }

Expr reshape_like(Expr x, Expr model) {
  if (provably_same(x.type(), model.type())) return x;
  return emit("Reshape", {x, shape_of(model)}, {{"allowzero", 1}});
}

Expr reshape(Expr x, const Ints& sizes) { return emit("Reshape", {x, x.ints(sizes)}); }

Expr transpose(Expr x, Ints order) {
  return std::ranges::is_sorted(order) ? x : emit("Transpose", {x}, {{"perm", std::move(order)}});
}

Expr transposed(Expr x) {
  Ints order(x.rank());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[wrap_axis(-1, x.rank())], order[wrap_axis(-2, x.rank())]);
  return transpose(x, order);
}

Expr unsqueeze(Expr x, const Ints& axes) {
  return axes.empty() ? x : emit("Unsqueeze", {x, x.ints(axes)});
}

Expr concat(const Exprs& parts, int64_t axis) {
  return parts.size() == 1 ? parts[0] : emit("Concat", parts, {{"axis", axis}});
}

Expr slice(Expr x, int64_t axis, int64_t first, int64_t last) {
  return emit("Slice", {x, x.ints({first}), x.ints({last}), x.ints({axis})});
}

Exprs split(Expr x, int64_t axis, const Ints& sizes) {
  return emit("Split", {x, x.ints(sizes)}, {{"axis", axis}}, Slots(sizes.size(), true));
}

Expr sizes_of(Expr x, int64_t first, int64_t last) { return slice(shape_of(x), 0, first, last); }

Expr full_like(Expr model, double number) {
  return emit("Expand", {model.scalar(number), shape_of(model)});
}

}  // namespace solder
