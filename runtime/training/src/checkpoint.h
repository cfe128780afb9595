#pragma once

#include <filesystem>

#include "numpy.h"
#include "solder/runtime/settings.h"

namespace solder {

/// How far training has come.
struct Progress {
  int64_t steps = 0;
  int64_t batches = 0;  ///< Each drew its own dropout masks.
  int64_t epoch = 0;
  int64_t row = 0;  ///< The next of that epoch.
};

/// Tells a loss that has risen, as it does when a run diverges, from one that only varies.
struct LossLevels {
  bool is_set = false;
  double first = 0, smoothed = 0, lowest = 0;  ///< The last is the least of the smoothed ones.

  /// Takes the next loss in. Returns whether it has not risen.
  bool accept(double loss);
};

/// All that later steps depend on, beside the model and the data. docs/training.md has the format.
struct Checkpoint {
  int64_t version = 0;
  uint64_t model = 0;  ///< Its `fingerprint`.
  uint64_t seed = 0;
  int64_t rows = 0;
  bool shuffles = false;
  Progress progress;
  LossLevels levels;
  Settings settings;
  Tensors state;
  /// Whose memory the state's elements are in. With null, they are in the host's.
  Device* device = nullptr;

  /// For one of version 1, which has no settings, it tells those that it can from `model`.
  static Checkpoint load(const std::filesystem::path& path, const Graph& model);
  /// It needs no second copy of the state. A new file is no more open than `sources` are. Throws,
  /// leaving the file, if a weight is not finite.
  void save(const std::filesystem::path& path, const std::vector<std::string>& sources) const;
};

/// A copy on the host of a tensor whose elements are in the memory of `device`, which may be null.
Tensor downloaded(const Tensor& tensor, Device* device);
/// Throws, naming one, if such tensors hold a number that is not finite.
void require_finite(const Tensors& state, Device* device, int64_t step);

/// Of a model's ops, and its weights but for `ignored`. Checkpoints hold it, so it must never
/// change.
uint64_t fingerprint(const Graph& model, const std::vector<std::string>& ignored = {});

}  // namespace solder
