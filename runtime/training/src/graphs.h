#pragma once

#include "batches.h"
#include "solder/runtime/trainer.h"

namespace solder {

inline bool accumulates_given_batches(const TrainOptions& options) {
  return options.accumulate > 1 && options.batch_size == 0;
}

/// A graph whose loss may be a part of a larger batch's.
struct PartGraph {
  Graph graph;
  std::optional<Graph> counting;  ///< Gives each part's share of the totals that it takes, if any.
};

/// A model on its way to being trained.
struct TrainingGraphs {
  Graph forward;   ///< With its loss, and with what is trained as inputs.
  PartGraph step;  ///< Optimized.
  std::string loss;
  std::vector<std::string> parameters, notes;
  ShardedState sharded;
  bool has_own_optimizer = false;  ///< Whether the model came with one, which fixes the rate.

  static TrainingGraphs of(Graph with_loss, const TrainOptions& options, const Dataset& data,
                           int processes);
  /// Gives the loss and the accuracy's counts, with dropout off, for batches of `data`.
  PartGraph for_evaluation(const TrainOptions& options, const Dataset& data) const;
};

}  // namespace solder
