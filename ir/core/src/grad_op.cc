// Derives the definition of a grad op from that of its forward op.
#include "grad_op.h"

#include <algorithm>

#include "solder/ir/gradient.h"

namespace solder {
namespace {

std::vector<Type> infer_grad(const OpDef& forward, const Signature& call) {
  const GradLayout layout = GradLayout::of(forward, call.attributes);
  if (call.inputs.size() <= layout.x()) fail("the forward op's inputs are missing");
  const auto inputs = call.inputs.subspan(layout.x());
  const std::vector<Type> outputs = infer_call(forward, {inputs, call.attributes, layout.outputs});
  for (size_t i = 0; i < layout.x(); ++i) {
    const Type& expected = outputs[i % layout.outputs];
    if (call.value(i) && contradict(call[i], expected)) {
      fail("input {} is {}, but the forward op gives {}", i, call[i], expected);
    }
  }
  std::vector<Type> types(std::max(inputs.size(), forward.inputs.size()));
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i]) types[i] = inputs[i]->type().without_contents();
  }
  return types;
}

// Runs the decomposition again and differentiates that.
Exprs derived_gradient(const OpDef& forward, const GradCall& call) {
  Builder& builder = std::ranges::find_if(call.x, &Expr::value)->builder();
  Slots results;
  for (const Expr& dy : call.dy) results.push_back(static_cast<bool>(dy));
  const Exprs y = forward.decompose({call.x, call.attributes, results});
  GradientTerms terms;
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i]) terms[y[i].value()].push_back(call.dy[i]);
  }
  return input_gradients(call, std::vector(builder.added()), terms);
}

Exprs decompose_grad(const OpDef& forward, const Call& flat) {
  const GradLayout layout = GradLayout::of(forward, flat.attributes);
  const auto at = [&](size_t i) { return flat.x.begin() + static_cast<ptrdiff_t>(i); };
  GradCall call{{Exprs(at(layout.x()), flat.x.end()), flat.attributes, flat.wanted},
                Exprs(at(layout.y()), at(layout.x())),
                Exprs(at(0), at(layout.y()))};
  call.x.resize(std::max(call.x.size(), forward.inputs.size()));
  call.wanted.resize(call.x.size());
  return forward.gradient ? forward.gradient(call) : derived_gradient(forward, call);
}

}  // namespace

Exprs input_gradients(const GradCall& call, std::span<Node* const> nodes, GradientTerms& terms) {
  Values sources;
  for (size_t i = 0; i < call.x.size(); ++i) {
    if (call.wanted[i]) sources.push_back(call.x[i].value());
  }
  backpropagate(std::ranges::find_if(call.x, &Expr::value)->builder(), nodes, sources, terms);
  Exprs dx(call.x.size());
  for (size_t i = 0; i < dx.size(); ++i) {
    if (call.wanted[i]) dx[i] = sum_terms(terms[call.x[i].value()], call.x[i]);
  }
  return dx;
}

OpDef grad_op(const OpDef& forward) {
  OpDef def{
      .name = forward.name + "Grad",
      .since = OpDef::kNotStandard,
      .defaults = forward.defaults,
      .infer = [&forward](const Signature& call) { return infer_grad(forward, call); },
      .decompose = [&forward](const Call& call) { return decompose_grad(forward, call); },
      .variant = forward.variant,
      .forward = &forward,
  };
  def.inputs.clear();
  def.outputs.clear();
  if (forward.variadic_outputs()) {
    def.inputs = {"operand?..."};
  } else {
    for (const char* prefix : {"d", ""}) {
      for (size_t i = 0; i < forward.outputs.size(); ++i) {
        def.inputs.push_back(prefix + operand_name(forward.outputs, i) + "?");
      }
    }
    def.inputs.insert(def.inputs.end(), forward.inputs.begin(), forward.inputs.end());
  }
  for (const std::string& input : forward.inputs) def.outputs.push_back("d" + input);
  return def;
}

}  // namespace solder
