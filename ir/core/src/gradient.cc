#include "solder/ir/gradient.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

namespace solder {
namespace {

// The attribute in which the grad node of an op with any number of outputs keeps that number.
constexpr const char* kArity = "forward_outputs";

bool may_be_float(const Value* value) {
  return value && (is_float(value->dtype()) || value->dtype() == DType::undefined);
}

bool contains(const std::vector<size_t>& list, size_t i) {
  return std::ranges::find(list, i) != list.end();
}

void require_gradient(const Node& node, const Registry& registry, const GradientTerms& terms) {
  if (!node.def() || !registry.find<OpDef>(node.op() + "Grad")) fail("{} has no gradient", node);
  for (const Value* output : node.outputs()) {
    if (output && !node.def()->is_result(output->slot()) && terms.contains(output)) {
      fail("{} has no gradient through its output {}", node, *output);
    }
  }
  for (size_t i = 0; i < node.inputs().size(); ++i) {
    if (!carries_gradient(node, i)) continue;
    if (const Value* x = node.input(i); !x->type().shape || x->dtype() == DType::undefined) {
      fail("cannot differentiate {}: the rank or type of {} is not known", node, *x);
    }
  }
}

Exprs add_twin(Builder& builder, Node& node, Slots wanted, GradientTerms& terms) {
  Graph& graph = builder.graph();
  require_gradient(node, graph.registry(), terms);
  if (const auto& saved = node.def()->saved) {
    for (const size_t slot : saved(node.attributes())) graph.require_output(&node, slot);
  }
  for (const size_t slot : node.def()->backward_states) {
    if (node.input(slot)) wanted[slot] = true;
  }
  GradCall call{{builder(node.inputs()), node.attributes(), std::move(wanted)},
                builder(node.outputs())};
  for (const Expr& y : call.y) {
    const auto found = terms.find(y.value());
    call.dy.push_back(found == terms.end() ? Expr() : sum_terms(found->second, y));
  }
  return emit_grad(node.op(), call);
}

}  // namespace

GradLayout GradLayout::of(const OpDef& forward, const Attributes& attributes) {
  if (!forward.variadic_outputs()) return {forward.outputs.size()};
  const int64_t count = attributes.integer(kArity);
  if (count < 1 || count > INT32_MAX) fail("attribute '{}' is out of range", kArity);
  return {static_cast<size_t>(count)};
}

std::vector<Node*> twins_of(const Node& node) {
  std::vector<Node*> twins;
  if (!node.def() || !node.output()) return twins;
  for (const Use& use : node.output()->uses()) {
    if (use.node && use.node->def() && use.node->def()->forward == node.def() &&
        use.index == GradLayout::of(*use.node).y()) {
      twins.push_back(use.node);
    }
  }
  return twins;
}

bool mirrors(const Node& grad, const Node& forward) {
  const GradLayout layout = GradLayout::of(grad);
  for (size_t i = 0; i < layout.outputs; ++i) {
    const Value* y = grad.input(layout.y(i));
    if (y && y != forward.output(i)) return false;
  }
  Attributes attributes = grad.attributes();
  attributes.erase(kArity);
  return attributes == forward.attributes() &&
         std::ranges::equal(std::span(grad.inputs()).subspan(layout.x()), forward.inputs());
}

bool carries_gradient(const Node& node, size_t i) {
  const OpDef* def = node.def();
  return may_be_float(node.input(i)) && std::ranges::any_of(node.outputs(), may_be_float) &&
         !(def && (def->stops_gradient || contains(def->static_inputs, i) ||
                   contains(def->type_inputs, i) || contains(def->state_inputs, i)));
}

Exprs emit_grad(const std::string& op, const GradCall& call) {
  Builder& builder = std::ranges::find_if(call.dy, &Expr::value)->builder();
  const auto& forward = builder.graph().registry().at<OpDef>(op);
  Attributes attributes = call.attributes;
  if (forward.variadic_outputs()) attributes.set(kArity, call.y.size());
  const GradLayout layout = GradLayout::of(forward, attributes);

  Exprs inputs = call.dy;
  inputs.resize(layout.y());
  inputs.insert(inputs.end(), call.y.begin(), call.y.end());
  inputs.resize(layout.x());
  inputs.insert(inputs.end(), call.x.begin(), call.x.end());
  Slots wanted = call.wanted;
  wanted.resize(call.x.size());
  for (size_t i = 0; i < wanted.size(); ++i) wanted[i] = wanted[i] && call.x[i];
  while (!wanted.empty() && !wanted.back()) wanted.pop_back();

  Exprs dx;
  if (!wanted.empty()) dx = emit(op + "Grad", inputs, std::move(attributes), std::move(wanted));
  dx.resize(call.x.size());
  return dx;
}

void backpropagate(Builder& builder, std::span<Node* const> nodes, const Values& sources,
                   GradientTerms& terms) {
  std::unordered_set<const Value*> varying(sources.begin(), sources.end());
  const auto wanted_of = [&](const Node& node) {
    Slots wanted;
    for (size_t i = 0; i < node.inputs().size(); ++i) {
      wanted.push_back(varying.contains(node.input(i)) && carries_gradient(node, i));
    }
    return wanted;
  };
  const auto any = [](const Slots& slots) { return std::ranges::count(slots, true) > 0; };

  for (const Node* node : nodes) {
    if (any(wanted_of(*node))) varying.insert(node->outputs().begin(), node->outputs().end());
  }
  for (Node* node : std::views::reverse(nodes)) {
    Slots wanted = wanted_of(*node);
    const auto has_terms = [&](const Value* y) { return terms.contains(y); };
    if (!any(wanted) || std::ranges::none_of(node->outputs(), has_terms)) continue;
    const Exprs dx = add_twin(builder, *node, std::move(wanted), terms);
    for (size_t i = 0; i < dx.size(); ++i) {
      if (dx[i]) terms[node->input(i)].push_back(dx[i]);
    }
  }
}

Expr sum_terms(const Exprs& terms, Expr x) {
  if (terms.empty()) return full_like(x, 0);
  constexpr ptrdiff_t kGroup = 32;
  if (std::ssize(terms) <= 2 * kGroup) return terms.size() == 1 ? terms[0] : emit("Sum", terms);
  Exprs groups;
  for (auto first = terms.begin(); first != terms.end();) {
    const auto last = first + std::min(kGroup, terms.end() - first);
    groups.push_back(sum_terms({std::exchange(first, last), last}, x));
  }
  return sum_terms(groups, x);
}

}  // namespace solder
