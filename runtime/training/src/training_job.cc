#include "solder/runtime/training_job.h"

#include <algorithm>
#include <chrono>
#include <list>

#include "interruption.h"
#include "keeper.h"
#include "solder/ir/bodies.h"
#include "solder/ir/file.h"
#include "solder/ir/io.h"
#include "solder/runtime/data.h"
#include "trainer_state.h"

namespace solder {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

constexpr std::chrono::minutes kUsualInterval{10};  // Between checkpoints, if none is given.
constexpr std::chrono::minutes kRetryInterval{1};

void check_counts(const Settings& settings) {
  if (settings.steps && settings.epochs) fail("give --steps or --epochs, not both");
  if (!(settings.timeout.value_or(1) > 0)) fail("--timeout is a number of seconds above 0");
  for (const auto& [name, count] : {std::pair("steps", settings.steps),
                                    {"epochs", settings.epochs},
                                    {"checkpoint-every", settings.checkpoint_every},
                                    {"eval-every", settings.eval_every},
                                    {"warmup", settings.warmup},
                                    {"decay-steps", settings.decay_steps}}) {
    if (count.value_or(0) < 0 || count > INT32_MAX) fail("--{} is out of range", name);
  }
}

class AtExit {
 public:
  explicit AtExit(std::function<void()> action) : action_(std::move(action)) {}
  AtExit(const AtExit&) = delete;
  AtExit& operator=(const AtExit&) = delete;
  ~AtExit() { action_(); }

 private:
  std::function<void()> action_;
};

bool is_multiple(int64_t step, const Settings::Integer& every) {
  return every.value_or(0) > 0 && step % every.value_or(1) == 0;
}

}  // namespace

std::vector<std::string> load_weights(Graph& model, const fs::path& path) {
  const Tensors weights = load_safetensors(path);
  std::vector<std::string> unused;
  try {
    unused = store_module_weights(model, weights);
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
  model.header().files.push_back(path);
  if (unused.empty()) return {};
  return {str("{}: the model does not use '{}'", path.string(), join(unused, "', '"))};
}

class TrainingJob::State {
 public:
  State(Graph model, Tensors data, Settings given, JobOptions options)
      : model_(std::move(model)),
        data_(std::move(data)),
        given_(std::move(given)),
        options_(std::move(options)),
        trainer(start()) {
    const fs::path& checkpoint =
        options_.checkpoint.empty() ? options_.resume : options_.checkpoint;
    if (given_.checkpoint_every && checkpoint.empty())
      fail("--checkpoint-every needs --checkpoint");
    if (!checkpoint.empty()) keeper_ = &keeper_of(checkpoint);
    // Better now than after hours of training.
    if (is_safetensors(options_.output)) {
      module_weights(inner().model(), trainer.weight_names());
    } else {
      refuse_misleading_model_name(options_.output);
    }
    std::error_code none;
    for (const fs::path& path : {options_.output, checkpoint}) {
      if (leads() && !path.empty() && !fs::is_fifo(path, none)) const PendingFile trial(path);
    }
  }

  /// `arguments` are those of `Trainer::step`.
  double step(const auto&... arguments) {
    const int64_t before = trainer.steps_done();
    // A run may diverge before its first checkpoint is due.
    if (trainer.batches_done() == 0 && settings.checkpoint_every) save_or_warn();
    const double loss = trainer.step(arguments...);
    if (trainer.steps_done() == before) return loss;
    for (Keeper& keeper : keepers_) keeper.judge(before, inner().was_level);
    if (is_multiple(before + 1, settings.checkpoint_every) || is_time_to_save()) save_or_warn();
    return loss;
  }

  bool run(const Tensors* held_out) {
    if (!settings.steps && !settings.epochs) fail("--steps or --epochs is required");
    if (accumulates_given_batches(inner().options)) fail("accumulating needs a batch size");
    const Interruption interruption([this] { rescue(); });
    std::unique_lock lock(mutex_);
    bool is_done = false;
    try {
      inner().interlock = &lock;
      const AtExit ends([&] { inner().interlock = nullptr; });
      is_done = take_steps(held_out);
    } catch (const Error& error) {
      const int64_t done = trainer.steps_done();
      if (!leads()) throw;
      fail("{}; {} step{} done, and {}", error.what(), done, done == 1 ? "" : "s",
           keeper_ ? keeper_->holdings() : "nothing was written");
    }
    on_first([&] { is_done ? finish() : save_for_later(); });
    return is_done;
  }

  void save_weights(const fs::path& path) const {
    if (leads()) save_safetensors(trainer.trained_weights(), path, model_.header().files);
  }

  void save_checkpoint(const fs::path& path) {
    on_first([&] {
      Keeper& keeper = keeper_of(path);
      std::error_code none;
      if (!fs::exists(path, none)) keeper = Keeper(path, model_.header().files);
      keeper.save(inner().checkpoint());
      last_keeper_ = &keeper;
    });
  }

  void resume(const fs::path& path) {
    if (options_.collective) options_.collective->any(false);  // The first may be writing it.
    trainer = resumed_from(path);
    if (!keeper_) keeper_ = last_keeper_;
  }

  std::optional<std::pair<fs::path, int64_t>> last_checkpoint() const {
    const std::optional<int64_t> step = last_keeper_ ? last_keeper_->step() : std::nullopt;
    return step ? std::optional(std::pair(last_keeper_->path(), *step)) : std::nullopt;
  }

  Settings settings;
  int64_t last_step = 0;
  std::vector<std::string> notes;

 private:
  bool leads() const { return !options_.collective || options_.collective->rank() == 0; }
  Trainer::State& inner() const { return *trainer.state_; }

  /// For what may take a checkpoint, which needs the others if they have parts of the state.
  void on_first(const std::function<void()>& work) const {
    if (inner().shards) return inner().shards->on_first(work);
    if (leads()) work();
  }

  bool is_time_to_save() const {
    const bool is_time = leads() && keeper_ && Clock::now() >= next_save_;
    return inner().shards ? options_.collective->any(is_time) : is_time;
  }

  Trainer start() {
    if (!options_.weights.empty()) notes_of_weights_ = load_weights(model_, options_.weights);
    if (!options_.resume.empty()) return resumed_from(options_.resume);
    Trainer fresh = trainer_for(given_);
    adopt(fresh, given_);
    return fresh;
  }

  Trainer resumed_from(const fs::path& path) {
    const Checkpoint saved = Checkpoint::load(path, model_);
    Settings merged = given_;
    merged.inherit(saved.settings);
    Trainer resumed = trainer_for(merged);
    resumed.state_->resume(saved, path);
    adopt(resumed, merged);
    if (saved.version == 1) {
      notes.push_back(
          str("{} is of version 1, which holds no settings, so give those of its run "
              "again; it goes on with the model as exported",
              path.string()));
    }
    last_keeper_ = find_keeper(path);
    if (!last_keeper_) last_keeper_ = &keepers_.emplace_back(path, model_.header().files);
    last_keeper_->note_resumed(resumed.steps_done());
    return resumed;
  }

  Trainer trainer_for(const Settings& s) const {
    check_counts(s);
    Graph model = model_;
    if (s.freeze_weights == true) freeze_defaults(model);
    keep_nodes(model, s.keep);
    DeviceOptions device = options_.device;
    if (const auto& collective = options_.collective) {
      if (s.timeout) collective->timeout_seconds = *s.timeout;
      if (device.id == 0) device.local_rank = collective->local_rank();
    }
    TrainOptions options{.gradient = s.grad_options(),
                         .appended = s.appended_loss(model),
                         .optimizer = s.chosen_optimizer(),
                         .batch_size = s.batch_size.value_or(0),
                         .accumulate = s.accumulate.value_or(1),
                         .shuffles = s.shuffle.value_or(true),
                         .seed = s.random_seed(),
                         .device = s.chosen_device(device),
                         .passes = s.chosen_passes(options_.own_passes),
                         .conversions = s.conversions(),
                         .skipped = s.skip,
                         .collective = options_.collective,
                         .splits_statistics = s.split_statistics.value_or(false),
                         .settings = s,
                         .paddings = s.paddings(),
                         .replaceable_weights = options_.replaceable_weights,
                         .shards_optimizer = s.shard_optimizer.value_or(false),
                         .recomputing = s.recomputing()};
    return {std::move(model), data_, std::move(options)};
  }

  /// Where it stops, and so the schedule, depend on its place in the data.
  void adopt(Trainer& heir, const Settings& s) {
    const int64_t last = s.epochs ? heir.step_ending_epoch(*s.epochs) : s.steps.value_or(0);
    const int64_t decay_steps = s.decay_steps.value_or(0);
    heir.set_schedule({s.warmup.value_or(0), Schedule::decay_named(s.decay.value_or("none")),
                       decay_steps > 0 ? decay_steps : last});
    settings = s;
    last_step = last;
    notes = notes_of_weights_;
    notes.insert(notes.end(), heir.notes().begin(), heir.notes().end());
  }

  Keeper* find_keeper(const fs::path& path) {
    const auto found = std::ranges::find_if(keepers_, [&](const Keeper& keeper) {
      return keeper.path() == path || is_same_file(keeper.path(), path);
    });
    return found == keepers_.end() ? nullptr : &*found;
  }

  Keeper& keeper_of(const fs::path& path) {
    if (Keeper* known = find_keeper(path)) return *known;
    if (std::error_code none; leads() && fs::exists(path, none))
      fail("{} exists; --resume from it, or remove it to start again", path.string());
    return keepers_.emplace_back(path, model_.header().files);
  }

  /// Beside the output, or else here.
  Keeper& spare_keeper() {
    const std::vector<std::string>& files = model_.header().files;
    const fs::path model = files.empty() ? "model" : fs::path(files[0]).filename();
    std::error_code none;
    const bool is_file = !options_.output.empty() && !fs::is_other(options_.output, none);
    return keeper_of(unused_path(is_file ? options_.output : model, "checkpoint", ".npz"));
  }

  void save_or_warn() {
    try {
      on_first([&] {
        if (!keeper_) return;
        keeper_->save(inner().checkpoint());
        last_keeper_ = keeper_;
      });
      next_save_ =
          settings.checkpoint_every ? Clock::time_point::max() : Clock::now() + kUsualInterval;
    } catch (const DeviceFailure&) {
      throw;
    } catch (const Error& error) {
      next_save_ = Clock::now() + kRetryInterval;
      if (options_.device.warn)
        options_.device.warn(str("{}; training goes on, and it is tried again", error.what()));
    }
  }

  /// Returns false if it is interrupted.
  bool take_steps(const Tensors* held_out) {
    if (!pause(std::nullopt, held_out)) return false;
    while (trainer.steps_done() < last_step) {
      const double loss = step();
      const int64_t done = trainer.steps_done();
      const bool evaluates = done == last_step || is_multiple(done, settings.eval_every);
      if (!pause(loss, evaluates ? held_out : nullptr)) return false;
    }
    return true;
  }

  /// What comes between steps. It may block, on a full pipe or another process, but it changes no
  /// weight, so a rescue need not wait for it. Returns whether to go on.
  bool pause(std::optional<double> loss, const Tensors* held_out) {
    const Unlocked waits(inner().interlock);
    const int64_t done = trainer.steps_done();
    if (loss && options_.stepped) options_.stepped(done, *loss);
    if (held_out) {
      const Evaluation evaluation = trainer.evaluate(*held_out);
      if (options_.evaluated) options_.evaluated(done, evaluation);
    }
    if (done >= last_step) return true;
    const bool is_signalled = Interruption::is_pending();
    return !(options_.collective ? options_.collective->any(is_signalled) : is_signalled);
  }

  /// On another thread, while a step may be under way: a launcher kills within a second or so.
  void rescue() {
    const std::scoped_lock lock(mutex_);
    if (!leads() || !inner().interlock || inner().shards) return;
    try {
      const Checkpoint checkpoint = inner().checkpoint();
      if (checkpoint.device) return;
      if (!keeper_) keeper_ = &spare_keeper();
      keeper_->save_apart(checkpoint);
    } catch (const Error&) {
      return;  // The end of the step tries again, and reports it.
    }
  }

  void save_for_later() {
    Checkpoint checkpoint = inner().checkpoint();
    if (checkpoint.shards) return save_anywhere(checkpoint);
    if (Device* device = std::exchange(checkpoint.device, nullptr)) {
      for (auto& [name, tensor] : checkpoint.state) tensor = downloaded(tensor, device);
    }
    if (!keeper_) keeper_ = &spare_keeper();
    keeper_->save_apart(checkpoint);
    save_anywhere(checkpoint);
  }

  void save_anywhere(const Checkpoint& checkpoint) {
    try {
      if (!keeper_) keeper_ = &spare_keeper();
      keeper_->save(checkpoint);
    } catch (const Error& error) {
      if (options_.device.warn) options_.device.warn(error.what());
      keeper_ = &spare_keeper();
      keeper_->save(checkpoint);
    }
    last_keeper_ = keeper_;
  }

  void write_output() const {
    if (is_safetensors(options_.output)) return save_weights(options_.output);
    save_model(trainer.trained_model(settings.training_mode.value_or(false)), options_.output);
  }

  /// The model comes first, since it is smaller. If either fails, the other holds the work.
  void finish() {
    if (keeper_) keeper_->wait();
    if (!options_.output.empty()) {
      try {
        write_output();
      } catch (const Error& error) {
        const Checkpoint checkpoint = inner().checkpoint();
        checkpoint.require_finite();
        save_anywhere(checkpoint);
        fail("{}; {}", error.what(), keeper_->holdings());
      }
      if (options_.wrote) options_.wrote(options_.output);
    }
    if (!keeper_) return;
    if (options_.output.empty()) return save_anywhere(inner().checkpoint());
    keeper_->save(inner().checkpoint());
    last_keeper_ = keeper_;
  }

  Graph model_;
  Tensors data_;
  Settings given_;
  JobOptions options_;
  std::vector<std::string> notes_of_weights_;
  std::list<Keeper> keepers_;
  Keeper* keeper_ = nullptr;       // Of the job's own checkpoint.
  Keeper* last_keeper_ = nullptr;  // Of the one that was last written or resumed from.
  Clock::time_point next_save_ = Clock::now() + kUsualInterval;
  std::mutex mutex_;  // `run` holds it, except while a rescue may read the state.

 public:
  Trainer trainer;
};

TrainingJob::TrainingJob(Graph model, Tensors data, Settings settings, JobOptions options)
    : state_(std::make_unique<State>(std::move(model), std::move(data), std::move(settings),
                                     std::move(options))) {}
TrainingJob::TrainingJob(TrainingJob&&) noexcept = default;
TrainingJob& TrainingJob::operator=(TrainingJob&&) noexcept = default;
TrainingJob::~TrainingJob() = default;

Trainer& TrainingJob::trainer() { return state_->trainer; }
const Settings& TrainingJob::settings() const { return state_->settings; }
std::vector<std::string> TrainingJob::notes() const { return state_->notes; }
int64_t TrainingJob::last_step() const { return state_->last_step; }
double TrainingJob::step() { return state_->step(); }
double TrainingJob::step(const Tensors& batch, const Tensors& on_device) {
  return state_->step(batch, on_device);
}
void TrainingJob::save_weights(const fs::path& path) const { state_->save_weights(path); }
bool TrainingJob::run(const Tensors* held_out) { return state_->run(held_out); }
void TrainingJob::save_checkpoint(const fs::path& path) { state_->save_checkpoint(path); }
void TrainingJob::resume(const fs::path& path) { state_->resume(path); }
std::optional<std::pair<fs::path, int64_t>> TrainingJob::last_checkpoint() const {
  return state_->last_checkpoint();
}

}  // namespace solder
