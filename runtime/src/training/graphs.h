#pragma once

#include "solder/runtime/trainer.h"

namespace solder {

/// A model on its way to being trained.
struct TrainingGraphs {
  Graph forward;  ///< With its loss, and with what is trained as inputs.
  Graph step;     ///< Optimized.
  std::string loss;
  std::vector<std::string> parameters, notes;
  bool has_own_optimizer = false;  ///< Whether the model came with one, which fixes the rate.

  /// `batch_rows` has each number of rows that this job's batches come in, if it splits the data.
  static TrainingGraphs of(Graph with_loss, const std::string& loss, const TrainOptions& options,
                           const Ints& batch_rows);
  /// Gives the loss, its weight and the accuracy's counts, with dropout off, for those batches.
  Graph for_evaluation(const TrainOptions& options, const Ints& batch_rows) const;
};

}  // namespace solder
