#pragma once

#include <optional>
#include <string>
#include <vector>

#include "solder/passes/training.h"
#include "solder/runtime/executor.h"

namespace solder {

struct TrainOptions;

/// The flags of `solder train`, by their names. One that is empty was not given. A checkpoint holds
/// them, so that a run goes on with those that it had.
struct Settings {
  using Text = std::optional<std::string>;
  using Texts = std::vector<std::string>;
  using Integer = std::optional<int64_t>;
  using Number = std::optional<double>;
  using Flag = std::optional<bool>;

  Text loss, loss_output, labels;
  Integer ignore_index, class_axis;
  Texts params, freeze;
  Texts padding_row;  ///< Each is `NAME=INDEX` or `NAME=none`.
  Flag as_exported;

  Text optimizer;
  Number lr, momentum, weight_decay, clip_norm;
  Integer warmup, decay_steps;
  Text decay;

  Integer steps, epochs, batch_size, accumulate, seed;
  Flag shuffle, split_statistics;
  Texts pad;  ///< Each is `NAME=VALUE`.
  Integer checkpoint_every, eval_every;
  Flag training_mode;

  Texts passes, option, skip, keep;
  Flag optimize, freeze_weights;
  Text precision, fp8_master;
  Integer fp8_window, fp8_margin;
  Flag fp8_power_of_two;
  Texts fp8_exclude;
  Text device;
  Flag tf32, tune;

  Flag shard_optimizer, recompute;
  Integer memory_limit;  ///< In bytes.
  Number timeout;        ///< In seconds.

  /// Calls `visit` with the name of each, and a pointer to its member.
  template <class Visit>
  static void for_each(Visit visit);
  /// Takes those that it lacks from `earlier`.
  void inherit(const Settings& earlier);

  // What they come to. Each throws if they contradict each other.
  /// Empty unless `loss` names one to append to `model`.
  std::optional<AppendedLoss> appended_loss(const Graph& model) const;
  GradOptions grad_options() const;
  std::map<std::string, double> paddings() const;
  /// Empty if none speaks of one.
  std::optional<Optimizer> chosen_optimizer() const;
  /// `skip`, and without `optimize` the device's fusing too.
  std::vector<std::string> skipped_in_plans() const {
    return optimize == false ? unfused(skip) : skip;
  }
  std::vector<Pass> chosen_passes(const std::vector<Pass>& own = {}) const;
  std::vector<Pass> conversions() const;
  Recomputing recomputing() const;
  std::shared_ptr<Device> chosen_device(DeviceOptions options = {}) const;
  uint64_t random_seed() const { return static_cast<uint64_t>(seed.value_or(0)); }

  /// As many as `options` tell.
  static Settings of(const TrainOptions& options);
};

/// What `solder grad` does. Returns the names of the parameters, and what the user should know.
struct GradReport {
  std::string loss;
  std::vector<std::string> parameters, notes;
};
GradReport make_training_graph(Graph& graph, const Settings& settings);

template <class Visit>
void Settings::for_each(Visit visit) {
  visit("loss", &Settings::loss);
  visit("loss_output", &Settings::loss_output);
  visit("labels", &Settings::labels);
  visit("ignore_index", &Settings::ignore_index);
  visit("class_axis", &Settings::class_axis);
  visit("params", &Settings::params);
  visit("freeze", &Settings::freeze);
  visit("padding_row", &Settings::padding_row);
  visit("as_exported", &Settings::as_exported);
  visit("optimizer", &Settings::optimizer);
  visit("lr", &Settings::lr);
  visit("momentum", &Settings::momentum);
  visit("weight_decay", &Settings::weight_decay);
  visit("clip_norm", &Settings::clip_norm);
  visit("warmup", &Settings::warmup);
  visit("decay", &Settings::decay);
  visit("decay_steps", &Settings::decay_steps);
  visit("steps", &Settings::steps);
  visit("epochs", &Settings::epochs);
  visit("batch_size", &Settings::batch_size);
  visit("accumulate", &Settings::accumulate);
  visit("seed", &Settings::seed);
  visit("shuffle", &Settings::shuffle);
  visit("split_statistics", &Settings::split_statistics);
  visit("pad", &Settings::pad);
  visit("checkpoint_every", &Settings::checkpoint_every);
  visit("eval_every", &Settings::eval_every);
  visit("training_mode", &Settings::training_mode);
  visit("passes", &Settings::passes);
  visit("option", &Settings::option);
  visit("skip", &Settings::skip);
  visit("keep", &Settings::keep);
  visit("optimize", &Settings::optimize);
  visit("freeze_weights", &Settings::freeze_weights);
  visit("precision", &Settings::precision);
  visit("fp8_master", &Settings::fp8_master);
  visit("fp8_window", &Settings::fp8_window);
  visit("fp8_margin", &Settings::fp8_margin);
  visit("fp8_power_of_two", &Settings::fp8_power_of_two);
  visit("fp8_exclude", &Settings::fp8_exclude);
  visit("device", &Settings::device);
  visit("tf32", &Settings::tf32);
  visit("tune", &Settings::tune);
  visit("shard_optimizer", &Settings::shard_optimizer);
  visit("recompute", &Settings::recompute);
  visit("memory_limit", &Settings::memory_limit);
  visit("timeout", &Settings::timeout);
}

}  // namespace solder
