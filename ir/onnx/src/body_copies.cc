#include "body_copies.h"

namespace solder {

Value* copy_constant(const Value& constant, Graph& to, std::string name) {
  if (!constant.constant()) fail("{} is stored in a form that is not supported", constant);
  Value* copy = constant.origin() == Origin::literal ? to.add_literal(*constant.constant())
                                                     : to.add_initializer("", *constant.constant());
  to.rename(copy, std::move(name));
  to.set_carried(copy, constant.carried());
  return copy;
}

Value* stand_in_for(const Value& outer, Graph& to, std::string name) {
  return outer.constant() ? copy_constant(outer, to, std::move(name))
                          : to.add_input(std::move(name), outer.type());
}

Copies own_inputs_in(Graph& to, const Body& body) {
  Copies copies;
  for (const Value* input : std::span(body.graph->inputs()).first(body.own_inputs))
    to.set_carried(copies[input] = to.add_input(input->name(), input->type()), input->carried());
  return copies;
}

std::vector<Node*> copy_nodes(const Graph& from, Graph& to, Copies& copies) {
  for (const Value* source : from.sources()) {
    if (!source->uses().empty() && !copies.contains(source))
      copies[source] = copy_constant(*source, to, source->name());
  }
  std::vector<Node*> added;
  for (const Node* node : from.nodes()) {
    Values inputs = node->inputs();
    for (Value*& input : inputs) input = input ? copies.at(input) : nullptr;
    const Node* copy = added.emplace_back(to.add_copy(*node, std::move(inputs)));
    for (const Value* output : node->outputs()) {
      if (output) copies[output] = copy->output(output->slot());
    }
  }
  return added;
}

void copy_whole(const Graph& from, Graph& to, Copies& copies) {
  copy_nodes(from, to, copies);
  for (Graph::Output output : from.outputs()) {
    output.value = copies.at(output.value);
    to.add_output(std::move(output));
  }
}

}  // namespace solder
