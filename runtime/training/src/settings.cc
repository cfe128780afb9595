#include "solder/runtime/settings.h"

#include <algorithm>
#include <charconv>

#include "solder/passes/precision.h"
#include "solder/runtime/trainer.h"

namespace solder {
namespace {

std::pair<std::string, std::optional<int64_t>> padding_row_in(const std::string& text) {
  const size_t equals = text.rfind('=');
  const std::string_view row = std::string_view(text).substr(equals + 1);
  int64_t index = 0;
  const auto [end, error] = std::from_chars(row.begin(), row.end(), index);
  if (equals == std::string::npos || (row != "none" && (error != std::errc() || end != row.end())))
    fail("--padding-row takes NAME=INDEX or NAME=none, not '{}'", text);
  return {text.substr(0, equals), row == "none" ? std::nullopt : std::optional(index)};
}

}  // namespace

void Settings::inherit(const Settings& earlier) {
  const Settings given = *this;
  for_each([&]<class T>(const char*, T Settings::* member) {
    if (this->*member == T()) this->*member = earlier.*member;
  });
  if (given.steps || given.epochs) {
    steps = given.steps;
    epochs = given.epochs;
  }
  if (device != earlier.device) std::tie(tf32, tune) = std::pair(given.tf32, given.tune);
}

std::optional<AppendedLoss> Settings::appended_loss(const Graph& model) const {
  const std::optional<AppendedLoss::Kind> kind = loss_kind_named(loss.value_or(""));
  const bool is_described = loss_output || labels || ignore_index || class_axis;
  if (!kind && is_described)
    fail(
        "--loss-output, --labels, --ignore-index and --class-axis need --loss cross-entropy or "
        "--loss mse");
  if (!kind || (model.find(loss.value_or("")) && !is_described)) return std::nullopt;
  if ((ignore_index || class_axis) && kind != AppendedLoss::Kind::cross_entropy)
    fail("--ignore-index and --class-axis are for cross-entropy");
  const AppendedLoss usual;
  return AppendedLoss{.kind = *kind,
                      .output = loss_output.value_or(""),
                      .labels = labels.value_or(usual.labels),
                      .ignore_index = ignore_index.value_or(usual.ignore_index),
                      .class_axis = class_axis};
}

GradOptions Settings::grad_options() const {
  GradOptions options{.loss = loss.value_or(""),
                      .parameters = params,
                      .frozen = freeze,
                      .as_exported = as_exported.value_or(false)};
  for (const std::string& text : padding_row) options.padding_rows.insert(padding_row_in(text));
  return options;
}

std::map<std::string, double> Settings::paddings() const {
  std::map<std::string, double> values;
  for (const std::string& text : pad) {
    const size_t equals = text.rfind('=');
    const std::string_view number = std::string_view(text).substr(equals + 1);
    const auto [end, error] =
        std::from_chars(number.begin(), number.end(), values[text.substr(0, equals)]);
    if (equals == std::string::npos || error != std::errc() || end != number.end())
      fail("--pad takes NAME=VALUE, not '{}'", text);
  }
  return values;
}

std::optional<Optimizer> Settings::chosen_optimizer() const {
  if (!optimizer && !lr && !momentum && !weight_decay && !clip_norm) return std::nullopt;
  const std::string name = optimizer.value_or("sgd");
  if (name != "sgd" && name != "adamw")
    fail("unknown optimizer '{}'; choose from sgd, adamw", name);
  if (weight_decay && name != "adamw") fail("--weight-decay needs --optimizer adamw");
  const Optimizer usual;
  return Optimizer{.kind = name == "adamw" ? Optimizer::Kind::adamw : Optimizer::Kind::sgd,
                   .learning_rate = lr.value_or(usual.learning_rate),
                   .weight_decay = weight_decay.value_or(usual.weight_decay),
                   .momentum = momentum.value_or(0),
                   .clip_norm = clip_norm.value_or(0)};
}

std::vector<Pass> Settings::chosen_passes(const std::vector<Pass>& own) const {
  std::vector<Pass> chosen = choose_passes(passes, option, own);
  if (optimize == false) chosen.clear();
  return chosen;
}

std::vector<Pass> Settings::conversions() const {
  const std::string name = precision.value_or("fp32");
  if (!name.ends_with("fp8") &&
      (fp8_window || fp8_margin || fp8_power_of_two || !fp8_exclude.empty() || fp8_master))
    fail("the --fp8 options need --precision fp8");
  if (fp8_master && fp8_master != "fp32" && fp8_master != "fp16")
    fail("--fp8-master is fp32 or fp16, not '{}'", *fp8_master);
  const ScalingRecipe usual;
  return precision_passes(
      name, {.recipe = {fp8_window.value_or(usual.window), fp8_margin.value_or(usual.margin),
                        fp8_power_of_two.value_or(false)},
             .excluded = fp8_exclude,
             .float16_master = fp8_master == "fp16"});
}

Recomputing Settings::recomputing() const {
  if (memory_limit.value_or(1) < 1) fail("--memory-limit is a number of bytes above 0");
  return {recompute.value_or(false), static_cast<size_t>(memory_limit.value_or(0))};
}

std::shared_ptr<Device> Settings::chosen_device(DeviceOptions options) const {
  options.allow_tf32 = tf32.value_or(false);
  if (options.allow_tf32 && device != "cuda") fail("--tf32 needs --device cuda");
  options.tunes = tune.value_or(false);
  if (options.tunes && device != "cuda") fail("--tune needs --device cuda");
  return make_device(device.value_or("cpu"), options);
}

Settings Settings::of(const TrainOptions& options) {
  const GradOptions& gradient = options.gradient;
  const Schedule& schedule = options.schedule;
  Settings settings{.loss = gradient.loss,
                    .params = gradient.parameters,
                    .freeze = gradient.frozen,
                    .as_exported = gradient.as_exported,
                    .warmup = schedule.warmup_steps,
                    .decay_steps = schedule.total_steps,
                    .decay = to_string(schedule.decay),
                    .batch_size = options.batch_size,
                    .accumulate = options.accumulate,
                    .seed = static_cast<int64_t>(options.seed),
                    .shuffle = options.shuffles,
                    .split_statistics = options.splits_statistics,
                    .skip = options.skipped};
  if (options.shards_optimizer) settings.shard_optimizer = true;
  if (options.recomputing.always) settings.recompute = true;
  if (const size_t limit = options.recomputing.memory_limit) settings.memory_limit = limit;
  for (const auto& [name, row] : gradient.padding_rows)
    settings.padding_row.push_back(str("{}={}", name, row ? std::to_string(*row) : "none"));
  for (const auto& [name, value] : options.paddings)
    settings.pad.push_back(str("{}={}", name, value));
  if (const auto& loss = options.appended) {
    const bool classifies = loss->kind == AppendedLoss::Kind::cross_entropy;
    settings.loss = classifies ? "cross-entropy" : "mse";
    settings.loss_output = loss->output;
    settings.labels = loss->labels;
    settings.class_axis = loss->class_axis;
    if (classifies) settings.ignore_index = loss->ignore_index;
  }
  if (const auto& optimizer = options.optimizer) {
    const bool is_adamw = optimizer->kind == Optimizer::Kind::adamw;
    settings.optimizer = is_adamw ? "adamw" : "sgd";
    settings.lr = optimizer->learning_rate;
    settings.momentum = optimizer->momentum;
    settings.clip_norm = optimizer->clip_norm;
    if (is_adamw) settings.weight_decay = optimizer->weight_decay;
  }
  // A conversion's summary tells its type.
  for (const char* precision : {"fp16", "bf16", "fp8", "bf16+fp8"}) {
    if (std::ranges::equal(precision_passes(precision), options.conversions, {}, &Pass::summary,
                           &Pass::summary))
      settings.precision = precision;
  }
  return settings;
}

GradReport make_training_graph(Graph& graph, const Settings& settings) {
  const std::optional<Optimizer> optimizer = settings.chosen_optimizer();
  if (optimizer && !settings.optimizer) fail("--lr needs --optimizer, as do its other settings");
  GradOptions options = settings.grad_options();
  const std::optional<AppendedLoss> appended = settings.appended_loss(graph);
  options.loss = appended ? add_loss(graph, *appended) : find_loss(graph, options.loss);
  if (!options.as_exported && !is_training_graph(graph)) restore_export(graph);
  const Graph exported = graph;
  GradReport report{options.loss, differentiate(graph, options)};
  report.notes = export_notes(exported, report.parameters, options.as_exported);
  if (optimizer) {
    track_batch_statistics(graph, options.as_exported);
    add_optimizer(graph, *optimizer);
  }
  return report;
}

}  // namespace solder
