#include "trainer_state.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "solder/ir/scaling.h"
#include "solder/runtime/data.h"
#include "solder/runtime/plan.h"

namespace solder {
namespace {

Graph restored(Graph model, const TrainOptions& options) {
  if (is_training_graph(model)) return model;
  expose_to_training(model, options.gradient);
  if (!options.gradient.as_exported) restore_export(model);
  return model;
}

Graph with_appended_loss(Graph model, const Tensors& data, TrainOptions& options) {
  if (options.batch_size < 0 || options.accumulate < 1 || options.batch_size > INT32_MAX ||
      options.accumulate > INT32_MAX)
    fail("{} batches of {} rows cannot make a step", options.accumulate, options.batch_size);
  if (options.collective && options.collective->size() == 1) options.collective = nullptr;
  if (!options.appended) {
    options.gradient.loss = find_loss(model, options.gradient.loss);
    return model;
  }
  if (is_training_graph(model)) fail("the model is a training graph already, so it has a loss");
  const auto labels = data.find(options.appended->labels);
  const bool has_shape = labels != data.end() && !data.contains(lengths_of(labels->first));
  options.gradient.loss = add_loss(model, *options.appended, has_shape ? &labels->second : nullptr);
  return model;
}

Batching batching_of(const Graph& with_loss, const TrainOptions& options) {
  Batching batching{options.batch_size};
  if (options.collective) {
    batching.rank = options.collective->rank();
    batching.processes = options.collective->size();
  }
  if (!batching.splits()) return batching;
  for (const Value* input : batched_inputs(with_loss, options.gradient.loss))
    batching.inputs.push_back(input->name());
  return batching;
}

/// Losses of a step's batches. A training graph's may be means, each over its `divisor`.
class LossTotal {
 public:
  LossTotal(const Graph& graph, const std::string& loss, bool has_parts)
      : loss_(loss), is_mean_(has_parts && graph.has_output(loss + ".divisor")) {}

  void add(const Executor& executor) {
    const double weight = is_mean_ ? executor.output(loss_ + ".divisor").at(0) : 1;
    if (weight > 0) sum_ += weight * executor.output(loss_).at(0);
    weights_ += weight;
  }
  double value() const { return is_mean_ && weights_ > 0 ? sum_ / weights_ : sum_; }

 private:
  const std::string& loss_;
  bool is_mean_;
  double sum_ = 0, weights_ = 0;
};

}  // namespace

Trainer::State::State(Graph model, Tensors data, TrainOptions given)
    : options(std::move(given)),
      fingerprint_(fingerprint(model, options.replaceable_weights)),
      model_(restored(std::move(model), options)),
      with_loss_(with_appended_loss(model_, data, options)),
      batching_(batching_of(with_loss_, options)),
      data_(std::move(data), with_loss_, batching_),
      graphs_(TrainingGraphs::of(with_loss_, options, data_, batching_.processes)),
      evaluator_(graphs_, options, data_, batching_),
      rows_of_state_(state_rows(graphs_.step.graph)) {
  std::erase_if(rows_of_state_,
                [](const StateRow& row) { return !row.next || is_accumulating(row.role); });
  data_.prepare(graphs_.forward, graphs_.loss, options.paddings);
  graphs_.notes.insert(graphs_.notes.end(), data_.notes().begin(), data_.notes().end());
  if (graphs_.step.counting) totals_.emplace(*graphs_.step.counting, options.device);
  set_schedule(options.schedule);
  if (options.recomputing.memory_limit > 0) require_room();
  if (graphs_.sharded.empty()) return;
  shards = std::make_unique<Shards>(
      *options.collective, graphs_.sharded, graphs_.step.graph,
      [this](const std::string& name, void* host, size_t offset, size_t count) {
        copy_out(host, own_state(*graphs_.step.graph.find_source(name)), offset, count, holder());
      });
}

void Trainer::State::require_room() const {
  const Graph& graph = graphs_.step.graph;
  plan_step(graph, *options.device,
            {.inputs = data_.largest_part(batching_.processes, graph),
             .skipped = options.skipped_in_plans(),
             .recomputing = options.recomputing,
             .ranks = batching_.processes});
}

void Trainer::State::set_schedule(const Schedule& schedule) {
  const bool decays = schedule.decay != Schedule::Decay::none;
  if ((decays || schedule.warmup_steps > 0) && graphs_.has_own_optimizer)
    fail("the model has its own optimizer, so no schedule applies");
  if (decays && schedule.total_steps == 0) fail("a decay needs --decay-steps, --steps or --epochs");
  if (decays && schedule.total_steps <= schedule.warmup_steps)
    fail("a decay that ends at step {} has no room after {} steps of warm-up", schedule.total_steps,
         schedule.warmup_steps);
  options.schedule = schedule;
}

void Trainer::State::start_executor() {
  const auto before_update = [this] {
    Unlocked::end_early(interlock);
    has_begun_update_ = true;
  };
  if (options.collective) options.collective->any(false);
  executor_.emplace(graphs_.step.graph, options.device,
                    ExecutorOptions{.seed = options.seed,
                                    .carry_state = true,
                                    .first_step = static_cast<uint64_t>(progress.batches),
                                    .collective = options.collective,
                                    .before_update = before_update,
                                    .skipped = options.skipped_in_plans(),
                                    .recomputing = options.recomputing});
}

double Trainer::State::step() {
  require_health();
  if (accumulates_given_batches(options)) fail("accumulating needs a batch size");
  if (!executor_) start_executor();
  const Ints rows = next_rows();
  std::vector<std::span<const int64_t>> batches;
  for (std::span rest(rows); !rest.empty(); rest = rest.subspan(batches.back().size()))
    batches.push_back(rest.first(std::min<size_t>(rest.size(), data_.batch_size())));
  const Tensors totals = totals_for(data_, batches);
  for (const StateRow& row :
       batches.size() > 1 && interlock ? rows_of_state_ : std::vector<StateRow>()) {
    if (const std::string& name = row.input->name();
        row.role == StateRole::statistic || is_fp8(row.role))
      statistics_before_[name] = downloaded(executor_->state_in_place(name), holder());
  }

  LossTotal total(graphs_.step.graph, graphs_.loss, options.accumulate > 1);
  try {
    for (const auto& batch : batches) {
      run_batch(batch, &batch == &batches.back(), totals);
      total.add(*executor_);
    }
  } catch (...) {
    failure_ = str("step {} failed", progress.steps + 1);
    throw;
  }
  statistics_before_.clear();
  const double loss = total.value();
  was_level = std::isfinite(loss) && levels_.accept(loss);
  if (!std::isfinite(loss)) give_up_at(loss);
  ++progress.steps;
  progress.batches += std::ssize(batches);
  progress.row += std::ssize(rows);
  if (progress.row == data_.rows())
    progress = {progress.steps, progress.batches, progress.epoch + 1, 0};
  return loss;
}

double Trainer::State::step(const Tensors& batch, const Tensors& on_device) {
  require_health();
  if (options.accumulate > 1 && !accumulates_given_batches(options))
    fail("a trainer that accumulates takes either a batch size or batches, not both");
  Batching whole = batching_;
  whole.size = 0;
  Dataset data(batch, graphs_.forward, whole, on_device);
  data.prepare(graphs_.forward, graphs_.loss, options.paddings, &data_);
  if (!executor_) start_executor();
  Ints rows(data.rows());
  std::iota(rows.begin(), rows.end(), 0);
  const bool ends_step = batches_in_hand_ + 1 == options.accumulate;
  fed_factor_.reset();
  feed(data, rows, ends_step, totals_for(data, {rows}),
       staging_.stage(on_device, graphs_.step.graph, *executor_, *options.device));
  has_begun_update_ = holder() || options.collective;
  try {
    executor_->step();
  } catch (...) {
    if (has_begun_update_) failure_ = str("step {} failed", progress.steps + 1);
    throw;
  }
  const double loss = executor_->output(graphs_.loss).at(0);
  was_level = std::isfinite(loss) && levels_.accept(loss);
  try {
    // A batch in which no label counts has no mean, and yet no gradient that does harm.
    if (!std::isfinite(loss)) require_finite(whole_state(), holder(), progress.steps);
  } catch (const Error&) {
    give_up_at(loss);
  }
  ++progress.batches;
  progress.steps += ends_step ? 1 : 0;
  batches_in_hand_ = ends_step ? 0 : batches_in_hand_ + 1;
  return loss;
}

void Trainer::State::give_up_at(double loss) {
  throw Error(failure_ = str("the loss is {} at step {}", loss, progress.steps + 1));
}

Shard Trainer::State::own_part(std::span<const int64_t> rows) const {
  return shard_of(std::ssize(rows), batching_.rank, batching_.processes);
}

Tensors Trainer::State::totals_for(const Dataset& data,
                                   const std::vector<std::span<const int64_t>>& batches) {
  const Unlocked waits(interlock);
  if (options.collective) options.collective->any(false);
  if (!totals_) return {};
  for (const auto& batch : batches) {
    if (const Shard own = own_part(batch); own.rows > 0)
      totals_->add(data.batch(batch, own, totals_->graph()));
  }
  return totals_->take(options.collective.get(),
                       [&] { return data.batch(batches[0], {0, 1}, totals_->graph()); });
}

void Trainer::State::run_batch(std::span<const int64_t> rows, bool ends_step,
                               const Tensors& totals) {
  const double factor = options.schedule.factor(progress.steps);
  const bool is_steady = std::exchange(fed_factor_, factor) == factor && !batching_.splits();
  // Data that never changes goes to the device once.
  if (!is_steady || !executor_->has_outputs()) feed(data_, rows, ends_step, totals);
  const Unlocked until_the_update(holder() ? nullptr : interlock);
  executor_->step();
}

void Trainer::State::feed(const Dataset& data, std::span<const int64_t> rows, bool ends_step,
                          const Tensors& totals, const Tensors& lent) {
  // A process with no row of its own runs the first, which counts for nothing.
  const Shard own = own_part(rows);
  const Shard taken = own.rows > 0 ? own : Shard{0, 1};
  Tensors inputs = data.batch(rows, taken, graphs_.step.graph);
  inputs.insert(totals.begin(), totals.end());
  if (!graphs_.has_own_optimizer) {
    const double rate = options.optimizer.value_or(Optimizer()).learning_rate;
    inputs[name_of(StateRole::learning_rate)] =
        Tensor::scalar(DType::float32, rate * options.schedule.factor(progress.steps));
  }
  if (options.accumulate > 1)
    inputs[name_of(StateRole::ends_step)] = Tensor::scalar(DType::boolean, ends_step);
  if (options.collective) {
    inputs[name_of(StateRole::share)] = Tensor::scalar(DType::float32, own.rows > 0);
    executor_->set_shard(taken);
  }
  executor_->set_inputs(inputs, lent);
}

int64_t Trainer::State::steps_for(int64_t rows) const {
  const int64_t each = data_.batch_size() * options.accumulate;
  return (rows + each - 1) / each;
}

int64_t Trainer::State::step_ending_epoch(int64_t epochs) const {
  if (epochs <= progress.epoch) return std::min(progress.steps, epochs * steps_per_epoch());
  return progress.steps + steps_for(data_.rows() - progress.row) +
         (epochs - progress.epoch - 1) * steps_per_epoch();
}

Ints Trainer::State::next_rows() {
  Ints rows(std::min(data_.batch_size() * options.accumulate, data_.rows() - progress.row));
  std::iota(rows.begin(), rows.end(), progress.row);
  if (!shuffles()) return rows;
  if (std::exchange(ordered_epoch_, progress.epoch) != progress.epoch)
    order_ = shuffled_rows(data_.rows(), options.seed, progress.epoch);
  for (int64_t& row : rows) row = order_[row];
  return rows;
}

std::string Trainer::State::name_of(StateRole role) const {
  const Value* input = find_state(graphs_.step.graph, role);
  return input ? input->name() : "";
}

void Trainer::State::require_health() const {
  if (!failure_.empty()) fail("{}, so the weights are lost; resume from a checkpoint", failure_);
}

Device* Trainer::State::holder() const {
  return executor_ && !options.device->traits().computes_on_host ? options.device.get() : nullptr;
}

Tensors Trainer::State::whole_state() const {
  require_health();
  Tensors all;
  for (const StateRow& row : rows_of_state_) all[row.input->name()] = own_state(*row.input);
  return all;
}

Tensor Trainer::State::own_state(const Value& input) const {
  return executor_ ? executor_->state_in_place(input.name()) : *input.stored();
}

const Ints& Trainer::State::whole_sizes_of(const Value& state) const {
  const Ints* sizes = shards ? shards->sizes_of(state.name()) : nullptr;
  return sizes ? *sizes : state.stored()->sizes();
}

std::optional<Tensor> Trainer::State::state_named(const std::string& name) const {
  const Tensors all = whole_state();
  return all.contains(name) ? std::optional(downloaded(all.at(name), holder())) : std::nullopt;
}

Tensors Trainer::State::store_weights(Graph& graph, bool borrows) const {
  const Tensors all = whole_state();
  require_finite(all, holder(), progress.steps);
  const Graph& step = graphs_.step.graph;
  Tensors lent;
  for (Value* place : graph.sources()) {
    const std::string& name = place->name();
    if (!place->stored() || !all.contains(name)) continue;
    const StateRole role = step.header().state.at(name).role;
    if (role != StateRole::parameter && role != StateRole::statistic &&
        !graph.header().state.contains(name) && !is_training_graph(model_))
      continue;
    const Tensor& state = all.at(name);
    if (graphs_.sharded.contains(name)) {
      if (!borrows) graph.store(place, shards->whole(name, state.dtype()));
      continue;
    }
    if (borrows && executor_ && place->origin() == Origin::input &&
        place->dtype() == state.dtype()) {
      lent[name] = state;
      continue;
    }
    Tensor weight = downloaded(state, holder());
    const Value* scaling = place->dtype() == state.dtype()
                               ? nullptr
                               : find_state(step, StateRole::weight_scaling, name);
    if (scaling)
      weight =
          ScaledTensor{weight, Scaling::of(downloaded(all.at(scaling->name()), holder()))}.real();
    graph.store(place, weight.as(place->dtype()));
  }
  return lent;
}

Evaluation Trainer::State::evaluate(const Tensors& arrays, const Tensors& on_device) {
  return evaluator_.evaluate(arrays, on_device,
                             [this](Graph& graph) { return store_weights(graph, true); });
}

Graph Trainer::State::trained_model() const {
  Graph model = model_;
  store_weights(model, false);
  if (is_training_graph(model_)) return model;
  for (const auto& [weight, copy, is_transposed] :
       tied_weights(model_, options.gradient.as_exported))
    store_tied_copy(model, {model.find(weight->name()), model.find(copy->name()), is_transposed});
  return model;
}

std::vector<std::string> Trainer::State::weight_names() const {
  std::vector<std::string> names;
  for (const StateRow& row : rows_of_state_) {
    if (row.role == StateRole::parameter || row.role == StateRole::statistic)
      names.push_back(row.input->name());
  }
  return names;
}

Checkpoint Trainer::State::checkpoint() const {
  if (batches_in_hand_ > 0)
    fail("a checkpoint holds whole steps, and this one has had {} of its {} batches",
         batches_in_hand_, options.accumulate);
  Checkpoint checkpoint{.model = fingerprint_,
                        .seed = options.seed,
                        .rows = data_.rows(),
                        .shuffles = shuffles(),
                        .progress = progress,
                        .levels = levels_,
                        .settings = options.settings ? *options.settings : Settings::of(options),
                        .state = whole_state(),
                        .device = holder(),
                        .shards = shards.get()};
  for (const auto& [name, sizes] : graphs_.sharded)
    checkpoint.state[name] = without_elements(checkpoint.state[name].dtype(), sizes);
  for (const auto& [name, tensor] : statistics_before_) checkpoint.state[name] = tensor;
  return checkpoint;
}

void Trainer::State::require_fit(const Checkpoint& saved) const {
  // Version 1 hashed the ops that another converter made of an old opset.
  const bool is_unknown = saved.version == 1 && model_.header().loaded_opset < 13;
  if (saved.model != fingerprint_ && !is_unknown) fail("it is a checkpoint of another model");
  if (saved.seed != options.seed)
    fail("it was trained with seed {}, not {}", saved.seed, options.seed);
  // Several processes count the rows of data that one process takes as it is.
  const bool is_one_batch = saved.version > 1 && saved.progress.row == 0 &&
                            saved.settings.batch_size.value_or(0) == 0 && options.batch_size == 0;
  if (!is_one_batch && (saved.rows != data_.rows() || saved.shuffles != shuffles())) {
    const auto order = [](int64_t rows, bool shuffled) {
      return rows == 1 ? "one batch" : str("{} rows, {}", rows, shuffled ? "shuffled" : "in order");
    };
    fail("its place is in data of {}, and this is {}", order(saved.rows, saved.shuffles),
         order(data_.rows(), shuffles()));
  }
  const std::string why = str("the optimizer, the parameters or the precision have changed{}",
                              saved.version == 1 && !options.gradient.as_exported
                                  ? "; version 1 trained each model as exported"
                                  : "");
  Tensors unused = saved.state;
  for (const StateRow& row : rows_of_state_) {
    const Value& input = *row.input;
    if (unused.erase(input.name()) == 0) fail("it has no state {}: {}", input, why);
    const Tensor& tensor = saved.state.at(input.name());
    // Version 1 kept 16-bit weights, and their moments, in 16 bits.
    const bool widens = saved.version == 1 && is_half(tensor.dtype());
    if (const Type whole{input.dtype(), to_shape(whole_sizes_of(input))};
        tensor.sizes() != whole.sizes() || (tensor.dtype() != whole.dtype && !widens))
      fail("its state {} is {}, not {}: {}", input, Type::of(tensor), whole, why);
  }
  if (!unused.empty()) fail("it has state '{}' to spare: {}", unused.begin()->first, why);
}

void Trainer::State::resume(const Checkpoint& saved, const std::filesystem::path& path) {
  try {
    require_fit(saved);
  } catch (const Error& error) {
    fail("cannot resume from {}: {}", path.string(), error.what());
  }
  progress = saved.progress;
  levels_ = saved.levels;
  batches_in_hand_ = 0;
  statistics_before_.clear();
  failure_ = "resuming failed";
  start_executor();
  saved.for_each_state([&](const std::string& name, const Tensor& whole) {
    const Tensor own = graphs_.sharded.contains(name) ? shards->rank().part_of(whole) : whole;
    executor_->set_state(name, own.as(graphs_.step.graph.find_source(name)->dtype()));
  });
  failure_.clear();
}

}  // namespace solder
