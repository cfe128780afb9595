#pragma once

#include <functional>

#include "graphs.h"

namespace solder {

/// Measures a model on held-out data. Processes take whole batches in turn.
class Evaluator {
 public:
  /// Gives a graph the weights so far. It returns those that an executor is to read in place.
  using Weights = std::function<Tensors(Graph&)>;

  /// The first three must outlive it.
  Evaluator(const TrainingGraphs& graphs, const TrainOptions& options, const Dataset& trained_on,
            Batching batching)
      : graphs_(graphs),
        options_(options),
        trained_on_(trained_on),
        batching_(std::move(batching)) {}

  Evaluation evaluate(const Tensors& arrays, const Tensors& on_device, const Weights& weights);

 private:
  const TrainingGraphs& graphs_;
  const TrainOptions& options_;
  const Dataset& trained_on_;
  Batching batching_;
  std::optional<PartGraph> optimized_;
  std::pair<Ints, bool> optimized_for_;  // Those sizes of batch, and whether there are several.
};

}  // namespace solder
