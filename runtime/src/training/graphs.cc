#include "training/graphs.h"

#include <algorithm>

#include "training/batches.h"

namespace solder {
namespace {

void fit_batches(Graph& graph, const Ints& batch_rows) {
  for (const Value* input : graph.inputs()) {
    const Type& type = input->type();
    const auto fits = [&](int64_t rows) { return !contradict(type.dim(0), rows); };
    if (!input->stored() && type.shape && type.rank() > 0 && !std::ranges::all_of(batch_rows, fits))
      return free_batch_axis(graph);
  }
}

/// Each output is computed and kept on each step.
void keep_outputs(Graph& graph, const std::function<bool(const std::string&)>& is_wanted) {
  for (const Graph::Output& output : std::vector(graph.outputs())) {
    if (!is_wanted(output.name)) graph.remove_output(output.name);
  }
  remove_dead_code(graph);
}

void add_own_optimizer(Graph& graph, const std::string& loss, const TrainOptions& options) {
  Optimizer optimizer = options.optimizer.value_or(Optimizer());
  optimizer.takes_rate = true;
  if (options.accumulate > 1) optimizer.accumulated_loss = loss;
  add_optimizer(graph, optimizer);
}

}  // namespace

TrainingGraphs TrainingGraphs::of(Graph with_loss, const std::string& loss,
                                  const TrainOptions& options, const Ints& batch_rows) {
  TrainingGraphs graphs{std::move(with_loss), Graph(), loss};
  Graph& forward = graphs.forward;
  const bool is_differentiated = is_training_graph(forward);
  const bool has_optimizer = is_differentiated && differentiated_inputs(forward).empty();
  if (has_optimizer && (options.optimizer || options.accumulate > 1))
    fail("the model has its own optimizer, so no other's settings apply");
  if (is_differentiated &&
      !(options.gradient.parameters.empty() && options.gradient.frozen.empty()))
    fail("the model is a training graph already, so its parameters cannot be chosen");
  if (std::ranges::count(forward.outputs(), loss, &Graph::Output::name) == 0)
    forward.add_output(loss, forward.find(loss));
  keep_outputs(forward, [&](const std::string& name) {
    return name == loss || name == loss + ".weight" || name.ends_with(".grad") ||
           name.ends_with(".next");
  });
  fit_batches(forward, batch_rows);

  GradOptions chosen = options.gradient;
  chosen.loss = loss;
  if (!is_differentiated) {
    graphs.parameters = mark_parameters(forward, chosen);
    graphs.notes = export_notes(forward, graphs.parameters);
  }
  Graph& step = graphs.step = forward;
  if (!is_differentiated) differentiate(step, chosen);
  if (options.collective) {
    if (const Node* node = dropout_across_rows(step)) {
      graphs.notes.push_back(
          str("the batch is not the first axis of {}, so its masks differ from "
              "those of one process",
              *node));
    }
    if (!step.find("data_parallel.share")) PassManager({data_parallel(loss)}).apply(step);
    if (std::ranges::count(options.conversions, "fp8_linear", &Pass::name) > 0)
      fail("each process would scale FP8 in its own way; use bfloat16");
  }
  if (!has_optimizer) add_own_optimizer(step, loss, options);
  optimize(step, {.passes = options.passes,
                  .conversions = options.conversions,
                  .skipped = options.skipped,
                  .device = nullptr});
  return graphs;
}

Graph TrainingGraphs::for_evaluation(const TrainOptions& options, const Ints& batch_rows) const {
  Graph graph = forward;
  for (const Node* node : graph.nodes()) {
    if (!node->is("AllReduce")) continue;
    for (Value* y : node->outputs()) {
      if (y) graph.replace_all_uses(y, node->input(y->slot()));
    }
  }
  keep_outputs(graph,
               [&](const std::string& name) { return name == loss || name == loss + ".weight"; });
  fit_batches(graph, batch_rows);
  disable_dropout(graph);
  add_loss_weight(graph, loss);
  add_accuracy(graph, loss);
  optimize(graph, {.passes = options.passes, .skipped = options.skipped, .device = nullptr});
  return graph;
}

}  // namespace solder
