// solder grad, solder train.
#include <algorithm>
#include <cmath>

#include "common.h"
#include "solder/ir/io.h"
#include "solder/ir/scaling.h"
#include "solder/passes/training.h"

namespace solder::cli {
namespace {

Optimizer optimizer_of(const Arguments& arguments) {
  Optimizer optimizer{arguments.optimizer == "adamw" ? Optimizer::Kind::adamw
                                                     : Optimizer::Kind::sgd};
  optimizer.learning_rate = arguments.learning_rate.value_or(optimizer.learning_rate);
  return optimizer;
}

void add_gradients(Graph& graph, const Arguments& arguments, Console& console) {
  const std::vector<std::string> names =
      differentiate(graph, {arguments.loss, arguments.parameters});
  console["parameters"] = names;
  console.say("{}: {}", counted(names.size(), "parameter"), join(names));
  if (std::ranges::any_of(names,
                          [&](const auto& name) { return is_half(graph.find(name)->dtype()); }))
    warn("16-bit parameters lose small updates; train the float32 model with --precision");
}

/// Completes whatever `graph` still lacks of a training graph.
void make_trainable(Graph& graph, const Arguments& arguments, Console& console) {
  const bool has_optimizer = is_training_graph(graph) && differentiated_inputs(graph).empty();
  if (has_optimizer && (!arguments.optimizer.empty() || arguments.learning_rate)) {
    fail("{} has its own optimizer, so --optimizer and --lr do not apply", arguments.model);
  }
  if (!is_training_graph(graph)) {
    add_gradients(graph, arguments, console);
  } else if (!arguments.parameters.empty()) {
    fail("{} is a training graph already, so --params does not apply", arguments.model);
  }
  if (!has_optimizer) add_optimizer(graph, optimizer_of(arguments));
}

/// Gives `model` as much of the trained graph's state as it has a place for.
void store_state(Graph& model, const Graph& trained, const Tensors& outputs) {
  Tensors real = outputs;
  unscale_weights(real);
  for (const auto& [state, next] : state_of(trained)) {
    const std::string& name = trained.outputs()[next].name;
    if (Value* place = model.find(state->name()))
      model.store(place, (place->dtype() == state->dtype() ? outputs : real).at(name));
  }
}

}  // namespace

Exit grad_command(const Arguments& arguments) {
  if (arguments.learning_rate && arguments.optimizer.empty()) fail("--lr needs --optimizer");
  Console console(arguments);
  Graph graph = load_model(arguments.model);
  const int opset = graph.header().opset;
  const std::string loss = find_loss(graph, arguments.loss);
  add_gradients(graph, arguments, console);
  if (!arguments.optimizer.empty()) add_optimizer(graph, optimizer_of(arguments));
  console["loss"] = loss;
  console["opset"] = graph.header().opset;
  console["nodes"] = graph.node_count();
  console.say("loss: {}", loss);
  if (graph.header().opset != opset)
    console.say("raised the opset from {} to {}", opset, graph.header().opset);
  save_model(graph, arguments.output);
  console.say("wrote {} ({})", arguments.output, counted(graph.node_count(), "node"));
  return console.finish();
}

Exit train_command(const Arguments& arguments) {
  Console console(arguments);
  const auto device = device_of(arguments);
  Graph model = load_model(arguments.model);
  const Tensors data = data_of(arguments, model);
  const std::string loss = find_loss(model, arguments.loss);
  Graph graph = model;
  prepare(graph, arguments);
  make_trainable(graph, arguments, console);
  optimize(graph, options_of(arguments));

  Executor executor(graph, device, {arguments.seed, true});
  executor.set_inputs(data);
  Json& losses = console["losses"] = Json::array();
  for (int step = 1; step <= arguments.steps; ++step) {
    executor.step();
    const double value = executor.output(loss).at(0);
    if (!std::isfinite(value)) fail("the loss is {} at step {}; nothing was written", value, step);
    losses.push_back(value);
    console.say("step {}: loss {:.7g}", step, value);
  }
  if (graph.find("loss_scale.value")) {
    const int64_t skipped = executor.output("loss_scale.skipped_steps.next").int_at(0);
    console["loss_scale"] = executor.output("loss_scale.value.next").at(0);
    console["skipped_steps"] = skipped;
    console.say("loss scale {}; {} skipped for overflow",
                executor.output("loss_scale.value.next").at(0), counted(skipped, "step"));
  }
  if (!arguments.output.empty()) {
    store_state(model, graph, executor.outputs());
    save_model(model, arguments.output);
    console.say("wrote {}", arguments.output);
  }
  return console.finish();
}

}  // namespace solder::cli
