#include "training/evaluation.h"

#include <numeric>

namespace solder {
namespace {

double everyones(Collective* collective, double own) {
  if (!collective) return own;
  auto number = static_cast<float>(own);
  collective->sum({&number, 1});
  return number;
}

}  // namespace

LossTotal::LossTotal(const Graph& graph, std::string loss)
    : loss_(std::move(loss)), is_mean_(graph.has_output(loss_ + ".divisor")) {}

void LossTotal::add(const Executor& executor) {
  const double weight = is_mean_ ? executor.output(loss_ + ".divisor").at(0) : 1;
  if (weight > 0) sum_ += weight * executor.output(loss_).at(0);
  weights_ += weight;
}

void LossTotal::gather(Collective& collective) {
  sum_ = everyones(&collective, sum_);
  weights_ = everyones(&collective, weights_);
}

Evaluation Evaluator::evaluate(const Tensors& arrays,
                               const std::function<void(Graph&)>& store_state) {
  Collective* const collective = options_.collective.get();
  if (collective) collective->any(false);
  const Dataset data(arrays, graphs_.forward, batching_);
  if (const auto labels = labels_of(graphs_.forward, graphs_.loss)) data.check(*labels);
  if (const Ints sizes = data.shard_sizes(1); !optimized_ || sizes != optimized_for_) {
    optimized_ = graphs_.for_evaluation(options_, sizes);
    optimized_for_ = sizes;
  }
  Graph graph = *optimized_;
  store_state(graph);
  Executor executor(graph, options_.device);
  const std::string& loss = graphs_.loss;
  const bool classifies = graph.has_output(loss + ".correct");
  LossTotal total(graph, loss);
  double correct = 0;
  double counted = 0;
  const int64_t size = data.batch_size();
  for (int64_t first = batching_.rank * size; first < data.rows();
       first += batching_.processes * size) {
    Ints rows(std::min(size, data.rows() - first));
    std::iota(rows.begin(), rows.end(), first);
    executor.set_inputs(data.batch(rows, graph));
    executor.step();
    total.add(executor);
    if (!classifies) continue;
    correct += executor.output(loss + ".correct").at(0);
    counted += executor.output(loss + ".counted").at(0);
  }
  if (collective) total.gather(*collective);
  correct = everyones(collective, correct);
  counted = everyones(collective, counted);
  if (total.is_empty() || (classifies && counted == 0))
    fail("every label of the held-out data is ignored, so there is nothing to measure");
  return {total.value(), classifies ? std::optional(correct / counted) : std::nullopt};
}

}  // namespace solder
