#include <cmath>
#include <map>

#include "solder/ir/builder.h"
#include "solder/passes/training.h"

namespace solder {
namespace {

std::vector<std::pair<Value*, size_t>> inputs_with_output(const Graph& graph,
                                                          const std::string& suffix) {
  std::map<std::string_view, size_t> outputs;
  for (size_t i = 0; i < graph.outputs().size(); ++i) outputs[graph.outputs()[i].name] = i;
  std::vector<std::pair<Value*, size_t>> pairs;
  for (Value* input : graph.inputs()) {
    const auto output = outputs.find(input->name() + suffix);
    if (output != outputs.end() && input->stored()) pairs.emplace_back(input, output->second);
  }
  return pairs;
}

}  // namespace

Values differentiated_inputs(const Graph& graph) {
  Values inputs;
  for (const auto& [input, output] : inputs_with_output(graph, ".grad")) inputs.push_back(input);
  return inputs;
}

std::vector<std::pair<Value*, size_t>> state_of(const Graph& graph) {
  return inputs_with_output(graph, ".next");
}

void add_optimizer(Graph& graph, const Optimizer& optimizer) {
  const Values parameters = differentiated_inputs(graph);
  if (parameters.empty())
    fail("the graph has no gradient of a stored parameter for an optimizer to apply");
  if (!std::isfinite(optimizer.learning_rate) || optimizer.learning_rate < 0) {
    fail("learning rate {} is not a number of at least 0", optimizer.learning_rate);
  }
  Builder builder(graph);
  const auto add_state = [&](const std::string& name, DType dtype, const Ints& sizes) {
    Value* state = graph.add_initializer(name, Tensor(dtype, sizes));
    graph.make_input(state);
    return builder(state);
  };
  const auto add_next = [&](Expr state, Expr next) {
    graph.add_output(state->name() + ".next", next.value());
  };

  Expr step;
  if (optimizer.kind == Optimizer::Kind::adamw) {
    const Expr steps_done = add_state("adamw.step", DType::int64, {});
    add_next(steps_done, step = steps_done + 1);
  }
  for (Value* parameter : parameters) {
    const Expr w = builder(parameter);
    const Expr g = builder(graph.find(w->name() + ".grad"));
    const Expr rate = w.scalar(optimizer.learning_rate);
    if (step) {
      const Expr m = add_state(w->name() + ".adamw.m", w->dtype(), w->stored()->sizes());
      const Expr v = add_state(w->name() + ".adamw.v", w->dtype(), w->stored()->sizes());
      const Attributes settings = {{"beta1", optimizer.beta1},
                                   {"beta2", optimizer.beta2},
                                   {"epsilon", optimizer.epsilon},
                                   {"weight_decay", optimizer.weight_decay}};
      const Exprs next = emit("AdamW", {w, g, m, v, rate, step}, settings, {true, true, true});
      add_next(w, next[0]);
      add_next(m, next[1]);
      add_next(v, next[2]);
    } else {
      add_next(w, emit("SGD", {w, g, rate}));
    }
    graph.remove_output(w->name() + ".grad");
  }
  graph.verify();
}

}  // namespace solder
