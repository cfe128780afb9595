#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "solder/ir/graph.h"

namespace solder {

class Builder;

/// A value with the builder that adds nodes after it, so that graphs can be written as formulas:
/// `0.5 * x * (1 + emit("Erf", {x / sqrt2}))`. A default `Expr` is an absent operand.
class Expr {
 public:
  Expr() = default;
  Expr(Builder& builder, Value* value) : builder_(&builder), value_(value) {}

  explicit operator bool() const { return value_ != nullptr; }
  Value* value() const { return value_; }
  /// These throw on an absent operand.
  Value* operator->() const;
  Builder& builder() const;
  const Type& type() const { return (*this)->type(); }
  int64_t rank() const { return type().rank(); }

  /// A scalar constant of this value's element type.
  Expr scalar(double number) const;
  /// A one-dimensional int64 constant.
  Expr ints(const Ints& numbers) const;
  Expr literal(Tensor tensor) const;

 private:
  Builder* builder_ = nullptr;
  Value* value_ = nullptr;
};

using Exprs = std::vector<Expr>;

/// Adds nodes to a graph, and remembers them.
class Builder {
 public:
  /// Sees each new node. If it returns values, they stand in for the node, which is erased.
  using Hook = std::function<std::optional<Exprs>(Builder&, const Node&)>;

  explicit Builder(Graph& graph, Hook hook = {}) : graph_(&graph), hook_(std::move(hook)) {}
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  Graph& graph() const { return *graph_; }
  /// The nodes added so far, in order.
  const std::vector<Node*>& added() const { return added_; }

  Expr operator()(Value* value) { return {*this, value}; }
  Exprs operator()(const Values& values);

  /// One result for each of `spec.outputs`.
  Exprs add(NodeSpec spec);
  /// Adds a node that Solder only carries, with one output of that type.
  Expr add_foreign(NodeSpec spec, Foreign foreign, Type type);
  /// Copies the nodes of `body`, with `arguments` for its inputs, and returns its outputs.
  Exprs inline_graph(const Graph& body, const Exprs& arguments);

 private:
  Graph* graph_;
  Hook hook_;
  std::vector<Node*> added_;
};

Values values_of(const Exprs& exprs);

/// Adds a node with one output, through the builder of its inputs.
Expr emit(std::string op, const Exprs& inputs, Attributes attributes = {});
Exprs emit(std::string op, const Exprs& inputs, Attributes attributes, Slots outputs);

Expr operator-(Expr a);
Expr operator+(Expr a, Expr b);
Expr operator-(Expr a, Expr b);
Expr operator*(Expr a, Expr b);
Expr operator/(Expr a, Expr b);
inline Expr operator+(Expr a, double b) { return a + a.scalar(b); }
inline Expr operator-(Expr a, double b) { return a - a.scalar(b); }
inline Expr operator*(Expr a, double b) { return a * a.scalar(b); }
inline Expr operator/(Expr a, double b) { return a / a.scalar(b); }
inline Expr operator+(double a, Expr b) { return b.scalar(a) + b; }
inline Expr operator-(double a, Expr b) { return b.scalar(a) - b; }
inline Expr operator*(double a, Expr b) { return b.scalar(a) * b; }
inline Expr operator/(double a, Expr b) { return b.scalar(a) / b; }

/// `x` itself if it has that type already.
Expr cast(Expr x, DType dtype);
Expr where(Expr test, Expr yes, Expr no);
Expr shape_of(Expr x);
Expr reshape_like(Expr x, Expr model);
Expr reshape(Expr x, const Ints& sizes);
Expr transpose(Expr x, Ints order);
/// Swaps the last two axes.
Expr transposed(Expr x);
Expr unsqueeze(Expr x, const Ints& axes);
Expr concat(const Exprs& parts, int64_t axis = 0);
Expr slice(Expr x, int64_t axis, int64_t first, int64_t last);
Exprs split(Expr x, int64_t axis, const Ints& sizes);
/// Sizes `first` up to `last` of `x`, as a tensor.
Expr sizes_of(Expr x, int64_t first, int64_t last);
/// A tensor of `model`'s type and shape, filled with `number`.
Expr full_like(Expr model, double number);

}  // namespace solder
