#pragma once

#include <filesystem>

#include "solder/ir/graph.h"

namespace solder {

/// How far training has come.
struct Progress {
  int64_t steps = 0;
  int64_t batches = 0;  ///< Each drew its own dropout masks.
  int64_t epoch = 0;
  int64_t row = 0;  ///< The next of that epoch.
};

/// All that later steps depend on, beside the model and the data. docs/training.md has the format.
struct Checkpoint {
  uint64_t model = 0;  ///< Its `fingerprint`.
  uint64_t seed = 0;
  int64_t rows = 0;
  bool shuffles = false;
  Progress progress;
  Tensors state;

  static Checkpoint load(const std::filesystem::path& path);
  void save(const std::filesystem::path& path) const;
};

/// Of a model's ops and its weights. Checkpoints hold it, so it must never change.
uint64_t fingerprint(const Graph& model);

}  // namespace solder
