#pragma once

#include <mutex>

#include "checkpoint.h"
#include "evaluation.h"
#include "solder/ir/state.h"
#include "staging.h"
#include "totals.h"

namespace solder {

/// Lets go of a lock, if there is one, for as long as this lasts.
class Unlocked {
 public:
  explicit Unlocked(std::unique_lock<std::mutex>* lock) : lock_(lock) {
    if (lock_) lock_->unlock();
  }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() { end_early(lock_); }

  static void end_early(std::unique_lock<std::mutex>* lock) {
    if (lock && !lock->owns_lock()) lock->lock();
  }

 private:
  std::unique_lock<std::mutex>* lock_;
};

class Trainer::State {
 public:
  State(Graph model, Tensors data, TrainOptions given);

  void set_schedule(const Schedule& schedule);
  double step();
  double step(const Tensors& batch, const Tensors& on_device);
  int64_t steps_per_epoch() const { return steps_for(data_.rows()); }
  int64_t step_ending_epoch(int64_t epochs) const;
  Ints next_rows();

  Evaluation evaluate(const Tensors& arrays, const Tensors& on_device);
  Graph trained_model() const;
  /// Of the parameters and the statistics.
  std::vector<std::string> weight_names() const;
  std::optional<Tensor> state_named(const std::string& name) const;
  /// The input that has that role, by name. Empty if there is none.
  std::string name_of(StateRole role) const;

  /// Its state is where the executor has it, so it is of use until the next update. With `shards`,
  /// it is of use only within their `on_first`.
  Checkpoint checkpoint() const;
  void resume(const Checkpoint& saved, const std::filesystem::path& path);
  const Graph& model() const { return model_; }
  const TrainingGraphs& graphs() const { return graphs_; }

  TrainOptions options;
  Progress progress;
  std::unique_ptr<Shards> shards;  ///< Null unless some state is in parts.
  /// Whether the last loss had not risen, so that the weights which gave it were sound.
  bool was_level = true;
  /// If set, the caller of `step` holds it. On a device that computes in the host's memory, the
  /// step lets go of it for as long as another thread may take a `checkpoint`.
  std::unique_lock<std::mutex>* interlock = nullptr;

 private:
  bool shuffles() const { return options.shuffles && options.batch_size > 0; }
  int64_t steps_for(int64_t rows) const;
  void require_room() const;
  void start_executor();
  Shard own_part(std::span<const int64_t> rows) const;
  Tensors totals_for(const Dataset& data, const std::vector<std::span<const int64_t>>& batches);
  void run_batch(std::span<const int64_t> rows, bool ends_step, const Tensors& totals);
  void feed(const Dataset& data, std::span<const int64_t> rows, bool ends_step,
            const Tensors& totals, const Tensors& lent = {});
  /// Records that the step in hand has spoiled the state, and throws.
  [[noreturn]] void give_up_at(double loss);
  void require_health() const;
  void require_fit(const Checkpoint& saved) const;
  /// In the device's memory once an executor has it, and before that in the host's.
  Tensors whole_state() const;
  Tensor own_state(const Value& input) const;
  const Ints& whole_sizes_of(const Value& state) const;
  Device* holder() const;
  /// Gives `graph` the weights so far. Returns those of its inputs' that it may read in place, if
  /// it `borrows`.
  Tensors store_weights(Graph& graph, bool borrows) const;

  uint64_t fingerprint_;
  Graph model_;
  Graph with_loss_;
  Batching batching_;
  Dataset data_;
  TrainingGraphs graphs_;
  Evaluator evaluator_;
  std::vector<StateRow> rows_of_state_;
  std::optional<Totals> totals_;
  std::optional<Executor> executor_;
  LossLevels levels_;
  /// The schedule's, when the executor was last given rows of the trainer's own data.
  std::optional<double> fed_factor_;
  Staging staging_;
  int64_t batches_in_hand_ = 0;  // That were given for a step which has not ended.
  bool has_begun_update_ = false;
  Ints order_;
  int64_t ordered_epoch_ = -1;
  /// Statistics from before the step in hand, if its batches change them one by one.
  Tensors statistics_before_;
  std::string failure_;
};

}  // namespace solder
