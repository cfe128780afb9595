#include "solder/ir/op.h"

#include <algorithm>

#include "grad_op.h"

namespace solder {
namespace {

void check_arity(const OpDef& def, const Signature& call) {
  const bool variadic = def.inputs.back().ends_with("...");
  if (!variadic && call.inputs.size() > def.inputs.size()) {
    fail("it has {} inputs, but takes at most {}", call.inputs.size(), def.inputs.size());
  }
  for (size_t i = 0; i < std::max(def.inputs.size(), call.inputs.size()); ++i) {
    const std::string& name = def.inputs[std::min(i, def.inputs.size() - 1)];
    if (!call.value(i) && name.find('?') == std::string::npos) fail("input '{}' is missing", name);
  }
  if (!def.variadic_outputs() && call.output_count > def.outputs.size()) {
    fail("it has {} outputs, but gives at most {}", call.output_count, def.outputs.size());
  }
}

}  // namespace

const Type& Signature::operator[](size_t i) const {
  if (!value(i)) fail("input {} is missing", i);
  return value(i)->type();
}

void register_op(Registry& registry, OpDef def) {
  if (def.name.find('_') != std::string::npos) fail("op name '{}' has an underscore", def.name);
  if (!def.infer || def.inputs.empty() || def.outputs.empty()) {
    fail("op '{}' needs inputs, outputs and a shape rule", def.name);
  }
  const OpDef& added = registry.add(std::move(def));
  // A derived gradient reruns the decomposition, which would draw other random numbers.
  if (added.gradient || (added.decompose && added.differentiable && !added.streams))
    registry.add(grad_op(added));
}

Signature signature_of(const Node& node) {
  return {node.inputs(), node.attributes(), node.spec().outputs.size()};
}

std::vector<Type> infer_call(const OpDef& def, const Signature& call, Typing typing) {
  check_arity(def, call);
  std::vector<Type> types(std::min(call.output_count, def.outputs.size()));
  try {
    types = def.infer(call);
  } catch (const Error&) {
    if (typing == Typing::now) throw;
  }
  if (types.size() < call.output_count) fail("it gives only {} outputs", types.size());
  return types;
}

std::vector<std::string> stream_attributes(const Node& node) {
  if (!node.def() || !node.def()->streams) return {};
  return node.def()->streams(signature_of(node));
}

Graph decomposition(const Node& node, const Registry& registry) {
  const OpDef* def = node.def();
  if (!def || !def->decompose) fail("{} has no decomposition", node);
  Graph body(registry);
  Builder builder(body);
  Call call{Exprs(std::max(def->inputs.size(), node.inputs().size())), node.attributes(),
            node.spec().outputs};
  call.wanted.resize(std::max(def->outputs.size(), call.wanted.size()));
  for (size_t i = 0; i < node.inputs().size(); ++i) {
    if (const Value* input = node.input(i)) {
      call.x[i] = builder(body.add_input(operand_name(def->inputs, i), input->type()));
    }
  }
  try {
    const Exprs results = def->decompose(call);
    for (const Value* output : node.outputs()) {
      if (!output) continue;
      const size_t slot = output->slot();
      Value* result = slot < results.size() ? results[slot].value() : nullptr;
      body.add_output(operand_name(def->outputs, slot), result);
    }
  } catch (const Error& error) {
    fail("{}: {}", node, error.what());
  }
  remove_dead_code(body);
  return body;
}

Exprs decompose(Builder& builder, const Node& node) {
  Values arguments = node.inputs();
  std::erase(arguments, nullptr);
  const Exprs present =
      builder.inline_graph(decomposition(node, builder.graph().registry()), builder(arguments));
  Exprs results;
  size_t next = 0;
  for (const Value* output : node.outputs()) results.push_back(output ? present[next++] : Expr());
  return results;
}

std::string operand_name(const std::vector<std::string>& names, size_t i) {
  const std::string& name = names[std::min(i, names.size() - 1)];
  const std::string stem = name.substr(0, name.find_first_of("?."));
  return name.ends_with("...") ? stem + std::to_string(i - (names.size() - 1)) : stem;
}

}  // namespace solder
