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

void add_chosen_optimizer(Graph& graph, const std::string& loss, const TrainOptions& options) {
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
  graphs.has_own_optimizer = is_differentiated && differentiated_inputs(forward).empty();
  if (graphs.has_own_optimizer && (options.optimizer || options.accumulate > 1))
    fail("the model has its own optimizer, so no other's settings apply");
  if (is_differentiated &&
      !(options.gradient.parameters.empty() && options.gradient.frozen.empty()))
    fail("the model is a training graph already, so its parameters cannot be chosen");
  if (!forward.has_output(loss)) forward.add_output(loss, forward.find(loss));
  keep_outputs(forward, [&](const std::string& name) {
    return name == loss || name == loss + ".divisor" || name.ends_with(".grad") ||
           name.ends_with(".next");
  });
  fit_batches(forward, batch_rows);

  if (!is_differentiated) {
    const Graph exported = forward;
    GradOptions chosen = options.gradient;
    chosen.loss = loss;
    graphs.parameters = mark_parameters(forward, chosen);
    graphs.notes = export_notes(exported, graphs.parameters);
  }
  Graph& step = graphs.step = forward;
  if (!is_differentiated) differentiate(step, {loss, graphs.parameters});
  const bool divides_batches = options.collective || options.accumulate > 1;
  if (divides_batches && !options.appended) {
    graphs.notes.push_back(str("'{}' is taken for a {} over the batch, to join its parts", loss,
                               add_loss_divisor(step, loss) ? "mean" : "sum"));
  }
  if (track_batch_statistics(step) > 0) {
    track_batch_statistics(forward);
    if (divides_batches)
      graphs.notes.emplace_back("a batch norm in training mode sees only its part of each batch");
  }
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
  if (!graphs.has_own_optimizer) add_chosen_optimizer(step, loss, options);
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
               [&](const std::string& name) { return name == loss || name == loss + ".divisor"; });
  fit_batches(graph, batch_rows);
  set_evaluation_mode(graph);
  add_loss_divisor(graph, loss);
  add_accuracy(graph, loss);
  optimize(graph, {.passes = options.passes, .skipped = options.skipped, .device = nullptr});
  return graph;
}

}  // namespace solder
