// solder grad, and the flags that it shares with solder train.
#include "common.h"
#include "solder/ir/io.h"

namespace solder::cli {

std::optional<AppendedLoss> appended_loss_of(const Arguments& a, const Graph& graph) {
  const std::optional<AppendedLoss::Kind> kind = loss_kind_named(a.loss);
  const bool is_described =
      !a.loss_output.empty() || !a.labels.empty() || a.ignore_index || a.class_axis;
  if (!kind && is_described)
    fail(
        "--loss-output, --labels, --ignore-index and --class-axis need --loss cross-entropy or "
        "--loss mse");
  if (!kind || (graph.find(a.loss) && !is_described)) return std::nullopt;
  if ((a.ignore_index || a.class_axis) && kind != AppendedLoss::Kind::cross_entropy)
    fail("--ignore-index and --class-axis are for cross-entropy");
  AppendedLoss loss{*kind, a.loss_output};
  if (!a.labels.empty()) loss.labels = a.labels;
  loss.ignore_index = a.ignore_index.value_or(loss.ignore_index);
  loss.class_axis = a.class_axis;
  return loss;
}

std::optional<Optimizer> optimizer_of(const Arguments& a) {
  if (a.optimizer.empty() && !a.learning_rate && !a.momentum && !a.weight_decay && !a.clip_norm)
    return std::nullopt;
  if (a.weight_decay && a.optimizer != "adamw") fail("--weight-decay needs --optimizer adamw");
  Optimizer optimizer{a.optimizer == "adamw" ? Optimizer::Kind::adamw : Optimizer::Kind::sgd};
  optimizer.learning_rate = a.learning_rate.value_or(optimizer.learning_rate);
  optimizer.weight_decay = a.weight_decay.value_or(optimizer.weight_decay);
  optimizer.momentum = a.momentum.value_or(0);
  optimizer.clip_norm = a.clip_norm.value_or(0);
  return optimizer;
}

Exit grad_command(const Arguments& arguments) {
  const std::optional<Optimizer> optimizer = optimizer_of(arguments);
  if (optimizer && arguments.optimizer.empty())
    fail("--lr needs --optimizer, as do its other settings");
  Console console(arguments);
  Graph graph = load_model(arguments.model);
  const int opset = graph.header().opset;
  const std::optional<AppendedLoss> appended = appended_loss_of(arguments, graph);
  const std::string loss = appended ? add_loss(graph, *appended) : find_loss(graph, arguments.loss);
  const Graph exported = graph;
  const std::vector<std::string> names =
      differentiate(graph, {loss, arguments.parameters, arguments.frozen});
  console["parameters"] = names;
  console.say("{}: {}", counted(names.size(), "parameter"), join(names));
  for (const std::string& text : export_notes(exported, names)) note(text);
  if (optimizer) add_optimizer(graph, *optimizer);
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

}  // namespace solder::cli
