// solder train.
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "progress.h"
#include "report.h"
#include "solder/ir/file.h"
#include "solder/ir/io.h"
#include "solder/runtime/data.h"

namespace solder::cli {
namespace {

volatile std::sig_atomic_t is_interrupted = 0;

/// The step in hand is finished and saved. A second Ctrl-C ends the process at once.
void stop_on_signals() {
  struct sigaction action{};
  action.sa_handler = [](int) { is_interrupted = 1; };
  action.sa_flags = SA_RESTART;
  for (const int signal : {SIGTERM, SIGUSR1, SIGHUP, SIGPIPE}) {
    struct sigaction before{};
    sigaction(signal, nullptr, &before);
    if (before.sa_handler != SIG_IGN) sigaction(signal, &action, nullptr);  // As under nohup.
  }
  action.sa_flags |= static_cast<int>(SA_RESETHAND);
  sigaction(SIGINT, &action, nullptr);
}

/// One that fails does not cost the others. Throws the first failure.
void each_in_turn(std::initializer_list<std::function<void()>> actions) {
  std::exception_ptr failure;
  for (const auto& action : actions) {
    try {
      action();
    } catch (const Error&) {
      if (!failure) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

TrainOptions training_options_of(const Arguments& a, const Graph& model) {
  const OptimizeOptions chosen = options_of(a);
  return {.gradient = {a.loss, a.parameters, a.frozen},
          .appended = appended_loss_of(a, model),
          .optimizer = optimizer_of(a),
          .batch_size = a.batch_size,
          .accumulate = a.accumulate,
          .shuffles = !a.no_shuffle,
          .seed = a.seed,
          .device = device_of(a),
          .passes = chosen.passes,
          .conversions = chosen.conversions,
          .skipped = chosen.skipped,
          .collective = mpi_world()};
}

class Training {
 public:
  Training(const Arguments& arguments, const Graph& model)
      : a_(arguments),
        console_(arguments, !leads()),
        trainer_(model, load_inputs(a_.data, model), training_options_of(a_, model)),
        checkpoint_(a_.checkpoint.empty() ? a_.resume : a_.checkpoint) {
    if (!a_.eval.empty()) load_held_out(model);
    if (a_.checkpoint_every > 0 && checkpoint_.empty())
      fail("--checkpoint-every needs --checkpoint");
    std::error_code none;
    if (std::filesystem::exists(checkpoint_, none) && !is_same_file(checkpoint_, a_.resume))
      fail("{} exists; --resume from it, or remove it to start again", checkpoint_);
    if (!a_.resume.empty()) trainer_.resume(a_.resume);
    last_ = a_.epochs > 0 ? trainer_.step_ending_epoch(a_.epochs) : a_.train_steps;
    trainer_.set_schedule({a_.warmup_steps, Schedule::decay_named(a_.decay),
                           a_.decay_steps > 0 ? a_.decay_steps : last_});
    // Better now than after hours of training.
    for (const std::string& path : {a_.output, a_.report, checkpoint_}) {
      if (leads() && !path.empty() && !std::filesystem::is_fifo(path, none))
        const PendingFile trial(path);
    }
  }

  Exit run() {
    introduce();
    bool stops = false;
    try {
      stops = take_steps();
    } catch (const Error& error) {
      write_page();
      fail("{}; {} done, and {}", error.what(), counted(trainer_.steps_done(), "step"),
           saved_ ? str("{} holds step {}", checkpoint_, *saved_) : "nothing was written");
    }
    if (stops && checkpoint_.empty()) checkpoint_ = free_name();
    each_in_turn({[&] { save_last(); },
                  [&] {
                    if (!stops) write_model();
                  },
                  [&] { write_page(); }});
    if (!stops) return console_.finish();
    console_.say("interrupted; go on with --resume {}", checkpoint_);
    const Exit status = console_.finish(Exit::interrupted);
    // The first process to exit with that status ends the others, which may still be writing.
    std::fflush(stdout);
    if (mpi_world()) mpi_world()->any(false);
    return status;
  }

 private:
  static bool leads() { return !mpi_world() || mpi_world()->rank() == 0; }

  void load_held_out(Graph model) {
    held_out_ = load_inputs(a_.eval, model);
    if (const auto appended = appended_loss_of(a_, model)) add_loss(model, *appended);
    for (const std::string& text : drop_spare_arrays(held_out_, model)) {
      if (leads()) note(str("{}: {}", a_.eval, text));
    }
  }

  void introduce() {
    if (const std::vector<std::string>& names = trainer_.parameters(); !names.empty()) {
      constexpr size_t kMostNamed = 12;
      console_["parameters"] = names;
      console_.say(
          "{}: {}", counted(names.size(), "parameter"),
          names.size() <= kMostNamed ? join(names) : str("{} ... {}", names.front(), names.back()));
    }
    for (const std::string& text : trainer_.notes()) {
      if (leads()) note(text);
    }
    console_["first_step"] = trainer_.steps_done() + 1;
    console_["losses"] = Json::array();
    if (a_.resume.empty()) return;
    console_.say("resuming after step {}", trainer_.steps_done());
    if (is_same_file(checkpoint_, a_.resume)) saved_ = trainer_.steps_done();
  }

  /// Returns whether it was interrupted.
  bool take_steps() {
    stop_on_signals();
    evaluate();
    const bool is_terminal = leads() && isatty(STDERR_FILENO) && (a_.json || isatty(STDOUT_FILENO));
    ProgressBar bar(console_, is_terminal, trainer_.steps_done(), last_);
    while (trainer_.steps_done() < last_) {
      if (mpi_world() ? mpi_world()->any(is_interrupted) : is_interrupted) return true;
      const double loss = trainer_.step();
      const int64_t step = trainer_.steps_done();
      if (a_.json || !a_.report.empty()) console_["losses"].push_back(loss);
      if (a_.checkpoint_every > 0 && step % a_.checkpoint_every == 0) save();
      bar.show(step, loss);
      if (step != last_ && (a_.eval_every == 0 || step % a_.eval_every != 0)) continue;
      bar.end_line();
      evaluate();
    }
    return false;
  }

  void evaluate() {
    if (a_.eval.empty()) return;
    const auto [loss, accuracy] = trainer_.evaluate(held_out_);
    Json entry = {{"step", trainer_.steps_done()}, {"loss", loss}};
    if (accuracy) entry["accuracy"] = *accuracy;
    console_["evaluations"].push_back(entry);
    console_.say("held out, after {}: loss {:.5g}{}", counted(trainer_.steps_done(), "step"), loss,
                 accuracy ? str(", accuracy {:.1f}%", 100 * *accuracy) : "");
  }

  void save() {
    if (!leads() || checkpoint_.empty() || saved_ == trainer_.steps_done()) return;
    trainer_.save_checkpoint(checkpoint_);
    saved_ = trainer_.steps_done();
  }

  void save_last() {
    save();
    if (saved_) console_.say("{} holds step {}", checkpoint_, *saved_);
    if (saved_) console_["checkpoint"] = checkpoint_;
    report_loss_scale();
  }

  void write_model() {
    if (!leads() || a_.output.empty()) return;
    Graph model = trainer_.trained_model();
    if (a_.eval_mode) set_evaluation_mode(model);
    save_model(model, a_.output);
    console_.say("wrote {}", a_.output);
  }

  /// Beside the output, or else here.
  std::string free_name() const {
    return unused_path(
        a_.output.empty() ? std::filesystem::path(a_.model).filename().string() : a_.output,
        "checkpoint", ".npz");
  }

  void report_loss_scale() {
    const std::optional<Tensor> scale = trainer_.state("loss_scale.value");
    const std::optional<Tensor> skipped = trainer_.state("loss_scale.skipped_steps");
    if (!scale || !skipped) return;
    console_["loss_scale"] = scale->at(0);
    console_["skipped_steps"] = skipped->int_at(0);
    console_.say("loss scale {}; {} skipped for overflow", scale->at(0),
                 counted(skipped->int_at(0), "step"));
  }

  void write_page() const {
    if (leads() && !a_.report.empty()) write_report(console_, a_, console_.json());
  }

  const Arguments& a_;
  Console console_;
  Trainer trainer_;
  int64_t last_ = 0;
  std::string checkpoint_;
  std::optional<int64_t> saved_;  // The step that it holds.
  Tensors held_out_;
};

}  // namespace

Exit train_command(const Arguments& arguments) {
  if (arguments.train_steps == 0 && arguments.epochs == 0) fail("--steps or --epochs is required");
  Graph model = load_model(arguments.model);
  spare_weights(model, arguments.report);
  prepare(model, arguments);
  return Training(arguments, model).run();
}

}  // namespace solder::cli
