#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "solder/ir/op.h"

// Each forward node has one grad node, its twin: `OpGrad(dy..., y..., x...) -> dx...`, with the
// same attributes. Any `dy` or `dx` may be absent. Reading `y` is what links the two.

namespace solder {

/// Where a grad node's operands are.
struct GradLayout {
  size_t outputs = 1;  ///< Of the forward op.

  static GradLayout of(const OpDef& forward, const Attributes& attributes);
  static GradLayout of(const Node& grad) { return of(*grad.def()->forward, grad.attributes()); }
  static size_t dy(size_t i = 0) { return i; }
  size_t y(size_t i = 0) const { return outputs + i; }
  size_t x(size_t i = 0) const { return 2 * outputs + i; }
};

inline bool is_grad(const Node& node) { return node.def() && node.def()->forward; }
/// The slot of the forward op's first input, in a node of that op or in its twin.
inline size_t first_input(const Node& node) { return is_grad(node) ? GradLayout::of(node).x() : 0; }
/// The grad nodes that are linked to `node`.
std::vector<Node*> twins_of(const Node& node);
/// Whether `grad` has exactly the operands and attributes of `forward`.
bool mirrors(const Node& grad, const Node& forward);
/// Whether a gradient would flow from `node`'s outputs to its input `i`.
bool carries_gradient(const Node& node, size_t i);

/// Adds the grad op of `op`. Returns a place for each input in `call.x`.
Exprs emit_grad(const std::string& op, const GradCall& call);

/// The gradient of each value, as terms still to be summed.
using GradientTerms = std::unordered_map<const Value*, Exprs>;

/// Adds a twin for each of `nodes` (producers first) that lies between `sources` and a value with
/// terms, and adds the terms that result. Throws, naming the node, if one has no gradient.
void backpropagate(Builder& builder, std::span<Node* const> nodes, const Values& sources,
                   GradientTerms& terms);

/// The sum of `terms`, the gradient of `x`: one term is that term, none is zeros. Very many are
/// summed in groups, so that a rewrite which changes one need not touch them all.
Expr sum_terms(const Exprs& terms, Expr x);

}  // namespace solder
