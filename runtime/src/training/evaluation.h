#pragma once

#include <functional>

#include "training/batches.h"
#include "training/graphs.h"

namespace solder {

/// Losses of batches, which add up to that of the whole.
class LossTotal {
 public:
  /// Of `graph`'s output `loss`.
  LossTotal(const Graph& graph, std::string loss);

  void add(const Executor& executor);
  /// Adds those of the other processes.
  void gather(Collective& collective);
  /// Whether it is a mean over nothing, as when every label is ignored. Its value is then 0.
  bool is_empty() const { return is_mean_ && weights_ == 0; }
  double value() const { return is_mean_ && !is_empty() ? sum_ / weights_ : sum_; }

 private:
  std::string loss_;
  bool is_mean_;
  double sum_ = 0, weights_ = 0;
};

/// Measures a model on held-out data. Processes take whole batches in turn.
class Evaluator {
 public:
  /// The first two must outlive it.
  Evaluator(const TrainingGraphs& graphs, const TrainOptions& options, const Batching& batching)
      : graphs_(graphs), options_(options), batching_(batching) {}

  /// `store_state` gives a graph the weights so far.
  Evaluation evaluate(const Tensors& arrays, const std::function<void(Graph&)>& store_state);

 private:
  const TrainingGraphs& graphs_;
  const TrainOptions& options_;
  Batching batching_;
  std::optional<Graph> optimized_;
  Ints optimized_for_;  // Those sizes of batch.
};

}  // namespace solder
