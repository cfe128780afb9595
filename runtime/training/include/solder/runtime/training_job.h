#pragma once

#include <filesystem>
#include <functional>

#include "solder/runtime/trainer.h"

namespace solder {

/// What a job needs beside its `Settings`, and which no checkpoint holds. Any may be empty.
struct JobOptions {
  std::filesystem::path checkpoint;  ///< By default `resume`.
  std::filesystem::path resume;
  /// Where `run` writes the trained model, or only the trained weights if it is a `.safetensors`.
  std::filesystem::path output;

  std::vector<Pass> own_passes;
  DeviceOptions device;  ///< Its `warn` also hears of a checkpoint that cannot be written.
  std::shared_ptr<Collective> collective;

  std::function<void(int64_t step, double loss)> stepped;
  std::function<void(int64_t step, const Evaluation&)> evaluated;
  std::function<void(const std::filesystem::path& output)> wrote;

  std::filesystem::path weights;                 ///< For `load_weights`.
  std::vector<std::string> replaceable_weights;  ///< See `TrainOptions`.
};

/// Gives `model` the weights in a `.safetensors` file, which has the module's names and layouts.
/// Returns what the user should know.
std::vector<std::string> load_weights(Graph& model, const std::filesystem::path& path);

/// What `solder train` does: a `Trainer` that looks after its checkpoints. With a collective, each
/// process makes the same calls, and only the first writes files.
class TrainingJob {
 public:
  /// Throws, before any step, if a file cannot be written or is another run's checkpoint.
  TrainingJob(Graph model, Tensors data, Settings settings, JobOptions options = {});
  TrainingJob(TrainingJob&&) noexcept;
  TrainingJob& operator=(TrainingJob&&) noexcept;
  ~TrainingJob();

  /// Until the next `resume`.
  Trainer& trainer();
  /// With those of the checkpoint, if it has resumed.
  const Settings& settings() const;
  std::vector<std::string> notes() const;
  /// Where `steps` or `epochs` has it stop, or 0.
  int64_t last_step() const;

  /// Takes a step, and saves a checkpoint if one is due. A failure to save is only reported.
  double step();
  double step(const Tensors& batch, const Tensors& on_device = {});
  /// Takes the remaining steps, evaluates on `held_out` unless that is null, and writes the output
  /// and the checkpoint. Returns false if a signal has stopped it, after saving a checkpoint.
  bool run(const Tensors* held_out = nullptr);

  /// As a `.safetensors` file.
  void save_weights(const std::filesystem::path& path) const;
  /// Throws if the file exists, and this job has neither written it nor resumed from it.
  void save_checkpoint(const std::filesystem::path& path);
  /// Each setting that this job was not given becomes the checkpoint's.
  void resume(const std::filesystem::path& path);
  /// The checkpoint that was last written or resumed from, and its step. Empty if there is none.
  std::optional<std::pair<std::filesystem::path, int64_t>> last_checkpoint() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace solder
