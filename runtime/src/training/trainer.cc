#include "solder/runtime/trainer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "solder/ir/scaling.h"
#include "training/checkpoint.h"
#include "training/evaluation.h"

namespace solder {
namespace {

bool is_finite(const Tensor& tensor) {
  for (int64_t i = 0, count = is_float(tensor.dtype()) ? tensor.size() : 0; i < count; ++i) {
    if (!std::isfinite(tensor.at(i))) return false;
  }
  return true;
}

Tensor transposed_matrix(const Tensor& matrix) {
  const int64_t rows = matrix.sizes()[0];
  const int64_t columns = matrix.sizes()[1];
  Tensor result(matrix.dtype(), {columns, rows});
  for (int64_t i = 0; i < rows * columns; ++i)
    result.set(i % columns * rows + i / columns, matrix.at(i));
  return result;
}

/// It is zero between steps.
bool is_accumulator(const std::string& name) {
  return name.ends_with(".accumulation") || name == "accumulation.weight";
}

Graph with_appended_loss(Graph model, TrainOptions& options) {
  if (options.batch_size < 0 || options.accumulate < 1 || options.batch_size > INT32_MAX ||
      options.accumulate > INT32_MAX)
    fail("{} batches of {} rows cannot make a step", options.accumulate, options.batch_size);
  if (options.accumulate > 1 && options.batch_size == 0) fail("accumulating needs a batch size");
  if (options.collective && options.collective->size() == 1) options.collective = nullptr;
  if (options.appended && is_training_graph(model))
    fail("the model is a training graph already, so it has a loss");
  options.gradient.loss = options.appended ? add_loss(model, *options.appended)
                                           : find_loss(model, options.gradient.loss);
  return model;
}

Batching batching_of(const TrainOptions& options) {
  if (!options.collective) return {options.batch_size};
  return {options.batch_size, options.collective->rank(), options.collective->size()};
}

}  // namespace

class Trainer::State {
 public:
  State(Graph model, const Graph& with_loss, Tensors data, TrainOptions given)
      : options(std::move(given)),
        model_(std::move(model)),
        data_(std::move(data), with_loss, batching_),
        graphs_(TrainingGraphs::of(with_loss, options.gradient.loss, options,
                                   data_.shard_sizes(batching_.processes))) {
    if (const auto labels = labels_of(graphs_.forward, graphs_.loss)) data_.check(*labels);
    graphs_.notes.insert(graphs_.notes.end(), data_.notes().begin(), data_.notes().end());
    set_schedule(options.schedule);
  }

  void set_schedule(const Schedule& schedule) {
    const bool decays = schedule.decay != Schedule::Decay::none;
    if ((decays || schedule.warmup_steps > 0) && graphs_.has_own_optimizer)
      fail("the model has its own optimizer, so no schedule applies");
    if (decays && schedule.total_steps <= schedule.warmup_steps)
      fail("a decay that ends at step {} has no room after {} steps of warm-up",
           schedule.total_steps, schedule.warmup_steps);
    options.schedule = schedule;
  }

  double step() {
    require_health();
    if (options.collective) options.collective->any(false);
    if (!executor_) {
      executor_.emplace(graphs_.step, options.device,
                        ExecutorOptions{.seed = options.seed,
                                        .carry_state = true,
                                        .first_step = static_cast<uint64_t>(progress.batches),
                                        .collective = options.collective});
    }
    const Ints rows = next_rows();
    failure_ = str("step {} failed", progress.steps + 1);
    LossTotal total(graphs_.step, graphs_.loss);
    for (std::span rest(rows); !rest.empty(); ++progress.batches) {
      const auto batch = rest.first(std::min<size_t>(rest.size(), data_.batch_size()));
      rest = rest.subspan(batch.size());
      run_batch(batch, rest.empty());
      if (options.accumulate > 1) total.add(*executor_);
    }
    const double loss =
        options.accumulate > 1 ? total.value() : executor_->output(graphs_.loss).at(0);
    if (!std::isfinite(loss))
      throw Error(failure_ = str("the loss is {} at step {}", loss, progress.steps + 1));
    failure_.clear();
    ++progress.steps;
    progress.row += std::ssize(rows);
    if (progress.row == data_.rows())
      progress = {progress.steps, progress.batches, progress.epoch + 1, 0};
    return loss;
  }

  int64_t steps_per_epoch() const { return steps_for(data_.rows()); }
  int64_t step_ending_epoch(int64_t epochs) const {
    if (epochs <= progress.epoch) return std::min(progress.steps, epochs * steps_per_epoch());
    return progress.steps + steps_for(data_.rows() - progress.row) +
           (epochs - progress.epoch - 1) * steps_per_epoch();
  }

  Ints next_rows() {
    Ints rows(std::min(data_.batch_size() * options.accumulate, data_.rows() - progress.row));
    std::iota(rows.begin(), rows.end(), progress.row);
    if (!shuffles()) return rows;
    if (std::exchange(ordered_epoch_, progress.epoch) != progress.epoch)
      order_ = shuffled_rows(data_.rows(), options.seed, progress.epoch);
    for (int64_t& row : rows) row = order_[row];
    return rows;
  }

  Evaluation evaluate(const Tensors& arrays) {
    return evaluator_.evaluate(arrays, [this](Graph& graph) { store_state(graph); });
  }

  Graph trained_model() const {
    Graph model = model_;
    store_state(model);
    for (const auto& [weight, copy] : tied_weights(model_))
      model.store(model.find(copy->name()),
                  transposed_matrix(*model.find(weight->name())->stored()));
    return model;
  }

  std::optional<Tensor> state_named(const std::string& name) const {
    require_health();
    for (const auto& [input, next] : state_of(graphs_.step)) {
      if (input->name() == name) return value_of(*input);
    }
    return std::nullopt;
  }

  Checkpoint checkpoint() const {
    return {fingerprint_, options.seed, data_.rows(), shuffles(), progress, whole_state()};
  }

  void resume(const Checkpoint& saved) {
    if (saved.model != fingerprint_) fail("it is a checkpoint of another model");
    if (saved.seed != options.seed)
      fail("it was trained with seed {}, not {}", saved.seed, options.seed);
    if (saved.rows != data_.rows() || saved.shuffles != shuffles()) {
      const auto order = [](int64_t rows, bool shuffled) {
        return rows == 1 ? "one batch"
                         : str("{} rows, {}", rows, shuffled ? "shuffled" : "in order");
      };
      fail("its place is in data of {}, and this is {}", order(saved.rows, saved.shuffles),
           order(data_.rows(), shuffles()));
    }
    Graph step = graphs_.step;
    Tensors unused = saved.state;
    constexpr const char* kWhy = "the optimizer, the parameters or the precision have changed";
    for (const auto& [input, next] : state_of(step)) {
      if (is_accumulator(input->name())) continue;
      if (unused.erase(input->name()) == 0) fail("it has no state {}: {}", *input, kWhy);
      step.store(input, saved.state.at(input->name()));
    }
    if (!unused.empty()) fail("it has state '{}' to spare: {}", unused.begin()->first, kWhy);
    graphs_.step = std::move(step);
    executor_.reset();
    progress = saved.progress;
    failure_.clear();
  }

  const TrainingGraphs& graphs() const { return graphs_; }

  TrainOptions options;
  Progress progress;

 private:
  bool shuffles() const { return options.shuffles && options.batch_size > 0; }

  int64_t steps_for(int64_t rows) const {
    const int64_t each = data_.batch_size() * options.accumulate;
    return (rows + each - 1) / each;
  }

  void run_batch(std::span<const int64_t> rows, bool ends_step) {
    const double factor = options.schedule.factor(progress.steps);
    const bool is_steady = std::exchange(last_factor_, factor) == factor && !batching_.splits();
    // Data that never changes goes to the device once.
    if (!is_steady || !executor_->has_outputs()) feed(rows, ends_step, factor);
    executor_->step();
  }

  void feed(std::span<const int64_t> rows, bool ends_step, double rate_factor) {
    // A process with no row of its own runs the first, which counts for nothing.
    const Shard own = shard_of(std::ssize(rows), batching_.rank, batching_.processes);
    const Shard taken = own.rows > 0 ? own : Shard{0, 1};
    Tensors inputs = data_.batch(rows.subspan(taken.first, taken.rows), graphs_.step);
    if (!graphs_.has_own_optimizer) {
      const double rate = options.optimizer.value_or(Optimizer()).learning_rate;
      inputs["learning_rate"] = Tensor::scalar(DType::float32, rate * rate_factor);
    }
    if (options.accumulate > 1)
      inputs["accumulation.ends"] = Tensor::scalar(DType::boolean, ends_step);
    if (options.collective) {
      inputs["data_parallel.share"] = Tensor::scalar(DType::float32, own.rows > 0);
      executor_->set_shard(taken);
    }
    executor_->set_inputs(inputs);
  }

  void require_health() const {
    if (!failure_.empty()) fail("{}, so the weights are lost; resume from a checkpoint", failure_);
  }
  Tensor value_of(const Value& state) const {
    return executor_ ? executor_->output(state.name() + ".next") : *state.stored();
  }
  Tensors whole_state() const {
    require_health();
    Tensors all;
    for (const auto& [input, next] : state_of(graphs_.step)) {
      if (is_accumulator(input->name())) continue;
      const Tensor& tensor = all[input->name()] = value_of(*input);
      if (!is_finite(tensor)) fail("{} is not finite after step {}", *input, progress.steps);
    }
    return all;
  }
  /// Gives `graph` as much of the state as it has a place for.
  void store_state(Graph& graph) const {
    Tensors stored;
    for (auto& [name, tensor] : whole_state()) stored[name + ".next"] = tensor;
    Tensors real = stored;
    unscale_weights(real);
    for (Value* place : graph.sources()) {
      const auto found = stored.find(place->name() + ".next");
      if (found == stored.end() || !place->stored()) continue;
      graph.store(place,
                  place->dtype() == found->second.dtype() ? found->second : real.at(found->first));
    }
  }

  Graph model_;
  uint64_t fingerprint_ = fingerprint(model_);
  Batching batching_ = batching_of(options);
  Dataset data_;
  TrainingGraphs graphs_;
  Evaluator evaluator_{graphs_, options, batching_};
  std::optional<Executor> executor_;
  double last_factor_ = 0;
  Ints order_;
  int64_t ordered_epoch_ = -1;
  std::string failure_;
};

Trainer::Trainer(Graph model, Tensors data, TrainOptions options) {
  const Graph with_loss = with_appended_loss(model, options);
  state_ =
      std::make_unique<State>(std::move(model), with_loss, std::move(data), std::move(options));
}
Trainer::Trainer(Trainer&&) noexcept = default;
Trainer& Trainer::operator=(Trainer&&) noexcept = default;
Trainer::~Trainer() = default;

double Trainer::step() { return state_->step(); }
int64_t Trainer::steps_done() const { return state_->progress.steps; }
int64_t Trainer::steps_per_epoch() const { return state_->steps_per_epoch(); }
int64_t Trainer::step_ending_epoch(int64_t epochs) const {
  return state_->step_ending_epoch(epochs);
}
void Trainer::set_schedule(const Schedule& schedule) { state_->set_schedule(schedule); }
Ints Trainer::next_rows() { return state_->next_rows(); }
Evaluation Trainer::evaluate(const Tensors& data) { return state_->evaluate(data); }
Graph Trainer::trained_model() const { return state_->trained_model(); }
std::optional<Tensor> Trainer::state(const std::string& name) const {
  return state_->state_named(name);
}
const std::vector<std::string>& Trainer::parameters() const { return state_->graphs().parameters; }
const std::vector<std::string>& Trainer::notes() const { return state_->graphs().notes; }

void Trainer::save_checkpoint(const std::filesystem::path& path) const {
  state_->checkpoint().save(path);
}

void Trainer::resume(const std::filesystem::path& path) {
  const Checkpoint saved = Checkpoint::load(path);
  try {
    state_->resume(saved);
  } catch (const Error& error) {
    fail("cannot resume from {}: {}", path.string(), error.what());
  }
}

}  // namespace solder
