#include <algorithm>
#include <cmath>
#include <map>

#include "precision/loss_scaling.h"
#include "solder/ir/builder.h"
#include "solder/ir/scaling.h"
#include "solder/passes/training.h"
#include "training/state.h"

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

bool is_training_graph(const Graph& graph) {
  const auto is_scaling = [](const auto& state) { return is_fp8_state(state.first->name()); };
  return !differentiated_inputs(graph).empty() || !std::ranges::all_of(state_of(graph), is_scaling);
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
  using namespace passes;
  Builder builder(graph);
  Expr step;
  if (optimizer.kind == Optimizer::Kind::adamw) {
    const Expr steps_done = add_state(builder, "adamw.step", Tensor(DType::int64, {}));
    add_next(steps_done, step = steps_done + 1);
  }
  for (Value* parameter : parameters) {
    const std::string& name = parameter->name();
    const Expr w = builder(unscaled(parameter));
    const Expr g = builder(graph.find(name + ".grad"));
    const Expr rate = w.scalar(optimizer.learning_rate);
    if (step) {
      const Expr m =
          add_state(builder, name + ".adamw.m", Tensor(w->dtype(), parameter->stored()->sizes()));
      const Expr v =
          add_state(builder, name + ".adamw.v", Tensor(w->dtype(), parameter->stored()->sizes()));
      const Attributes settings = {{"beta1", optimizer.beta1},
                                   {"beta2", optimizer.beta2},
                                   {"epsilon", optimizer.epsilon},
                                   {"weight_decay", optimizer.weight_decay}};
      const Exprs next = emit("AdamW", {w, g, m, v, rate, step}, settings, {true, true, true});
      add_next(builder(parameter), next[0]);
      add_next(m, next[1]);
      add_next(v, next[2]);
    } else {
      add_next(builder(parameter), emit("SGD", {w, g, rate}));
    }
    graph.remove_output(name + ".grad");
  }
  skip_overflowing_steps(graph);
  graph.verify();
}

}  // namespace solder
