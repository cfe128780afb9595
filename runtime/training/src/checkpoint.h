#pragma once

#include <filesystem>

#include "shards.h"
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
  /// If not null, it has the elements of the states that are in parts.
  Shards* shards = nullptr;
  MappedFile file;  ///< That it was loaded from.

  /// For one of version 1, which has no settings, it tells those that it can from `model`.
  /// It checks all of the file, but of each state it keeps only the type.
  static Checkpoint load(const std::filesystem::path& path, const Graph& model);
  /// Of one that was loaded. Only one is in memory at a time.
  void for_each_state(const std::function<void(const std::string&, const Tensor&)>& visit) const;
  /// It needs no second copy of the state. A new file is no more open than `sources` are. Throws,
  /// leaving the file, if a weight is not finite.
  void save(const std::filesystem::path& path, const std::vector<std::string>& sources) const;
  /// Throws, naming one, if a state holds a number that is not finite.
  void require_finite() const;

 private:
  void read(const std::string& name, void* host, size_t offset, size_t count) const;
};

/// A tensor whose elements are elsewhere.
Tensor without_elements(DType dtype, const Ints& sizes);
/// Copies bytes of a tensor whose elements are in the memory of `device`, which may be null.
void copy_out(void* host, const Tensor& tensor, size_t offset, size_t count, Device* device);
/// A copy on the host of such a tensor.
Tensor downloaded(const Tensor& tensor, Device* device);
/// As a checkpoint does, for such tensors.
void require_finite(const Tensors& state, Device* device, int64_t step);

/// Of a model's ops, and its weights but for `ignored`. Checkpoints hold it, so it must never
/// change.
uint64_t fingerprint(const Graph& model, const std::vector<std::string>& ignored = {});

}  // namespace solder
