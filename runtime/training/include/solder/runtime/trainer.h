#pragma once

#include <filesystem>

#include "solder/passes/training.h"
#include "solder/runtime/optimize.h"
#include "solder/runtime/settings.h"

namespace solder {

/// The learning rate rises in a line over the warm-up, and then stays or falls.
struct Schedule {
  enum class Decay : uint8_t { none, linear, cosine };

  int64_t warmup_steps = 0;
  Decay decay = Decay::none;
  int64_t total_steps = 0;  ///< By when it has fallen to 0.

  /// What the rate is multiplied by, after that many steps.
  double factor(int64_t steps_done) const;
  /// "none", "linear" or "cosine".
  static Decay decay_named(std::string_view name);
};

std::string to_string(Schedule::Decay decay);

struct TrainOptions {
  GradOptions gradient;                  ///< The loss, and what is trained.
  std::optional<AppendedLoss> appended;  ///< In place of a loss that the model has.
  /// Plain SGD if absent. It must be, for a graph that has its own.
  std::optional<Optimizer> optimizer;
  Schedule schedule;

  int64_t batch_size = 0;  ///< Rows, of all processes together. With 0, all of the data.
  int64_t accumulate = 1;  ///< Batches in a step.
  bool shuffles = true;    ///< Anew for each epoch, if there is a batch size.
  uint64_t seed = 0;       ///< Of the shuffling and the dropout masks.

  std::shared_ptr<Device> device = make_device("cpu");
  std::vector<Pass> passes = default_passes();
  std::vector<Pass> conversions;  ///< From `precision_passes`.
  std::vector<std::string> skipped;
  std::shared_ptr<Collective> collective;  ///< Such as `mpi_world()`. May be null.
  /// Lets a batch norm in training mode see only a part of each batch, where that is taken in
  /// parts.
  bool splits_statistics = false;
  /// What checkpoints record, if not `Settings::of` these options.
  std::optional<Settings> settings;

  /// What examples of uneven length are padded with, by input. By default the model tells.
  std::map<std::string, double> paddings;
  /// Weights whose first values do not tell this model from another, for a checkpoint.
  std::vector<std::string> replaceable_weights;

  /// With a collective, each process keeps and updates only its part of the optimizer's state.
  bool shards_optimizer = false;
  Recomputing recomputing;

  /// With no passes it trains unfused, so the device fuses nothing either.
  std::vector<std::string> skipped_in_plans() const {
    return passes.empty() ? unfused(skipped) : skipped;
  }
};

struct Evaluation {
  double loss = 0;
  std::optional<double> accuracy;  ///< If the loss is a cross-entropy.
};

/// Trains a model on arrays whose first axis is the examples. With a collective, each process makes
/// one from the same arguments, and takes each step and each evaluation with the others.
class Trainer {
 public:
  /// `model` is an inference graph or a training graph. `data` may be mapped files, of which it
  /// reads a batch at a time, in types that convert to the model's. Throws, saying what settles it,
  /// if the model lacks what it takes to train as PyTorch does.
  Trainer(Graph model, Tensors data, TrainOptions options = {});
  Trainer(Trainer&&) noexcept;
  Trainer& operator=(Trainer&&) noexcept;
  ~Trainer();

  /// Returns the loss before the update. Throws if that is not finite, after which only `resume`
  /// makes the trainer usable again.
  double step();
  /// Trains on that batch, which may have other sizes than the last, and returns its loss. With
  /// `accumulate` and no `batch_size`, so many calls make a step. The elements of `on_device` are
  /// in the device's memory, and ready for its stream. A loss that is not finite throws only if it
  /// has spoiled the weights.
  double step(const Tensors& batch, const Tensors& on_device = {});
  int64_t steps_done() const;
  int64_t batches_done() const;
  int64_t steps_per_epoch() const;
  /// The step after which so many epochs are done, even if earlier ones had another batch size.
  /// For an epoch that is over, no more than `steps_done`.
  int64_t step_ending_epoch(int64_t epochs) const;
  /// Replaces the schedule, whose length may depend on the epoch's.
  void set_schedule(const Schedule& schedule);
  /// The rows of the data that the next step takes, in order.
  Ints next_rows();

  /// With the weights so far, in evaluation mode. Throws if no label counts.
  Evaluation evaluate(const Tensors& data, const Tensors& on_device = {});
  /// The model that was given, with the weights so far. Unless it is a training graph, it is in
  /// evaluation mode by default.
  Graph trained_model(bool keeps_training_mode = false) const;
  /// The parameters and statistics that it trains, under the module's names and in its layouts.
  Tensors trained_weights() const;
  /// Of those, in the model.
  std::vector<std::string> weight_names() const;
  /// A weight, or any other state, by name. Empty if there is none. Of a sharded one, it is this
  /// process's part.
  std::optional<Tensor> state(const std::string& name) const;
  /// The same for a state that belongs to no parameter.
  std::optional<Tensor> state(StateRole role) const;

  /// The file is the old checkpoint or the new, whole. Throws, leaving it, if a weight is not
  /// finite. If the optimizer is sharded, all processes call this, and the first writes.
  void save_checkpoint(const std::filesystem::path& path) const;
  /// Later steps give the bits that they would have given where the checkpoint was saved. Throws,
  /// changing nothing, if that was another model, optimizer, data set size or seed. The options
  /// stay as they were given; a `TrainingJob` takes those that it lacks from the checkpoint.
  void resume(const std::filesystem::path& path);

  Device& device() const;
  /// Those that it chose. Empty if the model was a training graph.
  const std::vector<std::string>& parameters() const;
  /// What the user should know of how this model trains.
  const std::vector<std::string>& notes() const;

 private:
  friend class TrainingJob;
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace solder
