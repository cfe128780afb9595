#include "graphs.h"

#include <algorithm>
#include <set>

#include "solder/ir/op_attributes.h"
#include "solder/ir/state.h"

namespace solder {
namespace {

void fit_batches(Graph& graph, const std::string& loss, const Dataset& data, int processes) {
  const Values batched = data.batched_in(graph);
  for (const int64_t rows : data.shard_sizes(processes)) {
    const auto fits = [&](const Value* input) { return !contradict(input->type().dim(0), rows); };
    if (!std::ranges::all_of(batched, fits)) return free_batch_axis(graph, loss, batched);
  }
}

/// Each output is computed and kept on each step.
void keep_outputs(Graph& graph, const std::set<std::string>& wanted) {
  graph.remove_outputs([&](const Graph::Output& output) { return !wanted.contains(output.name); });
  remove_dead_code(graph);
}

std::set<std::string> outputs_for_training(const Graph& graph, const std::string& loss) {
  std::set<std::string> names = {loss};
  if (is_training_graph(graph)) names.insert(loss + ".divisor");
  for (const auto& [name, entry] : graph.header().state) names.insert({entry.gradient, entry.next});
  return names;
}

std::optional<Graph> join_parts(Graph& graph, const std::string& loss, const Dataset& data) {
  Graph counting = make_loss_additive(graph, loss, data.batched_in(graph));
  return counting.outputs().empty() ? std::nullopt : std::optional(std::move(counting));
}

void refuse_split_norms(const Graph& graph) {
  for (const Node* node : graph.nodes()) {
    if (!node->is("BatchNormalization") || !node->attributes().as<attr::BatchNorm>().training_mode)
      continue;
    fail(
        "the batch norm of {} would see only a part of each batch, which changes the loss; take "
        "each batch whole, or give --split-statistics to train so, as PyTorch would",
        *node->input(1));
  }
}

void share_among_processes(TrainingGraphs& graphs, const Dataset& data) {
  Graph& step = graphs.step.graph;
  if (const Node* node = dropout_across_rows(step, data.batched_in(step))) {
    graphs.notes.push_back(
        str("the batch is not the first axis of {}, so its masks differ from those of one process",
            *node));
  }
  if (!find_state(step, StateRole::share)) PassManager({data_parallel(graphs.loss)}).apply(step);
}

void add_chosen_optimizer(Graph& graph, const std::string& loss, const TrainOptions& options) {
  Optimizer optimizer = options.optimizer.value_or(Optimizer());
  optimizer.takes_rate = true;
  if (options.accumulate > 1) optimizer.accumulated_loss = loss;
  add_optimizer(graph, optimizer);
}

}  // namespace

TrainingGraphs TrainingGraphs::of(Graph with_loss, const TrainOptions& options, const Dataset& data,
                                  int processes) {
  const GradOptions& chosen = options.gradient;
  const std::string& loss = chosen.loss;
  TrainingGraphs graphs{.forward = std::move(with_loss), .step = {Graph()}, .loss = loss};
  Graph& forward = graphs.forward;
  const bool is_differentiated = is_training_graph(forward);
  graphs.has_own_optimizer = is_differentiated && differentiated_inputs(forward).empty();
  if (graphs.has_own_optimizer && (options.optimizer || options.accumulate > 1))
    fail("the model has its own optimizer, so no other's settings apply");
  if (is_differentiated &&
      !(chosen.parameters.empty() && chosen.frozen.empty() && chosen.padding_rows.empty()))
    fail("the model is a training graph already, so its parameters cannot be chosen");
  if (!forward.has_output(loss)) forward.add_output(loss, forward.find(loss));
  // The exporter's records speak of all of the model, also of what the loss does not need.
  if (!is_differentiated) {
    const Graph exported = forward;
    graphs.parameters = mark_parameters(forward, chosen);
    graphs.notes = export_notes(exported, graphs.parameters, chosen.as_exported);
  }
  keep_outputs(forward, outputs_for_training(forward, loss));
  fit_batches(forward, loss, data, processes);

  const bool divides_batches = processes > 1 || options.accumulate > 1;
  if (divides_batches && !options.splits_statistics) refuse_split_norms(forward);
  Graph& step = graphs.step.graph = forward;
  if (!is_differentiated) {
    // Batches that come one by one cannot be counted ahead, so the optimizer weighs each instead.
    if (divides_batches && !accumulates_given_batches(options))
      graphs.step.counting = join_parts(step, loss, data);
    differentiate(step, {loss});
  }
  for (Graph* graph : {&step, &forward}) track_batch_statistics(*graph, chosen.as_exported);
  if (processes > 1) share_among_processes(graphs, data);
  if (!graphs.has_own_optimizer) add_chosen_optimizer(step, loss, options);
  optimize(step, {.passes = options.passes,
                  .conversions = options.conversions,
                  .skipped = options.skipped,
                  .device = nullptr});
  if (processes > 1 && options.shards_optimizer)
    graphs.sharded = shard_optimizer(step, {options.collective->rank(), processes});
  return graphs;
}

PartGraph TrainingGraphs::for_evaluation(const TrainOptions& options, const Dataset& data) const {
  PartGraph part{forward};
  Graph& graph = part.graph;
  for (const Node* node : graph.nodes()) {
    if (!node->is("AllReduce")) continue;
    for (Value* y : node->outputs()) {
      if (y) graph.replace_all_uses(y, node->input(y->slot()));
    }
  }
  keep_outputs(graph, {loss});
  fit_batches(graph, loss, data, 1);
  set_evaluation_mode(graph);
  add_accuracy(graph, loss);
  if (data.rows() > data.batch_size()) part.counting = join_parts(graph, loss, data);
  optimize(graph, {.passes = options.passes, .skipped = options.skipped, .device = nullptr});
  return part;
}

}  // namespace solder
