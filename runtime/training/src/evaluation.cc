#include "evaluation.h"

#include <numeric>

#include "staging.h"
#include "totals.h"

namespace solder {
namespace {

double everyones(Collective* collective, double own) {
  if (!collective) return own;
  auto number = static_cast<float>(own);
  collective->sum({&number, 1});
  return number;
}

std::vector<Ints> own_batches(const Dataset& data, const Batching& batching) {
  std::vector<Ints> batches;
  const int64_t size = data.batch_size();
  for (int64_t first = batching.rank * size; first < data.rows();
       first += batching.processes * size) {
    Ints& rows = batches.emplace_back(std::min(size, data.rows() - first));
    std::iota(rows.begin(), rows.end(), first);
  }
  return batches;
}

}  // namespace

Evaluation Evaluator::evaluate(const Tensors& arrays, const Tensors& on_device,
                               const Weights& weights) {
  Collective* const collective = options_.collective.get();
  if (collective) collective->any(false);
  Dataset data(arrays, graphs_.forward, batching_, on_device);
  data.prepare(graphs_.forward, graphs_.loss, options_.paddings, &trained_on_);
  if (const std::pair kind(data.shard_sizes(1), data.rows() > data.batch_size());
      !optimized_ || kind != optimized_for_) {
    optimized_ = graphs_.for_evaluation(options_, data);
    optimized_for_ = kind;
  }
  const std::vector<Ints> batches = own_batches(data, batching_);
  Tensors totals;
  if (optimized_->counting) {
    Totals counter(*optimized_->counting, options_.device);
    for (const Ints& rows : batches) counter.add(data.batch(rows, counter.graph()));
    totals = counter.take(collective,
                          [&] { return data.batch(Ints(data.batch_size()), counter.graph()); });
  }

  Graph graph = optimized_->graph;
  Tensors lent = weights(graph);
  Executor executor(graph, options_.device, {.skipped = options_.skipped_in_plans()});
  lent.merge(Staging().stage(on_device, graph, executor, *options_.device));
  const std::string& name = graphs_.loss;
  const bool classifies = graph.has_output(name + ".correct");
  double loss = 0;
  double correct = 0;
  double counted = 0;
  for (const Ints& rows : batches) {
    Tensors inputs = data.batch(rows, graph);
    inputs.insert(totals.begin(), totals.end());
    executor.set_inputs(inputs, lent);
    executor.step();
    loss += executor.output(name).at(0);
    if (!classifies) continue;
    correct += executor.output(name + ".correct").at(0);
    counted += executor.output(name + ".counted").at(0);
  }
  for (double* sum : {&loss, &correct, &counted}) *sum = everyones(collective, *sum);
  if (classifies && counted == 0)
    fail("every label of the held-out data is ignored, so there is nothing to measure");
  return {loss, classifies ? std::optional(correct / counted) : std::nullopt};
}

}  // namespace solder
