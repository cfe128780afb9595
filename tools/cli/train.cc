// solder train.
#include <unistd.h>

#include <csignal>
#include <iostream>

#include "progress.h"
#include "report.h"
#include "solder/ir/file.h"
#include "solder/ir/io.h"
#include "solder/runtime/data.h"
#include "solder/runtime/training_job.h"

namespace solder::cli {
namespace {

bool leads() { return !mpi_world() || mpi_world()->rank() == 0; }

/// Tells what a job does.
class Training {
 public:
  Training(const Arguments& arguments, const Graph& model)
      : a_(arguments),
        console_(arguments, !leads()),
        job_(model, load_inputs(a_.data, model), a_, job_options()) {
    if (job_.last_step() == 0 && !job_.settings().epochs) fail("--steps or --epochs is required");
    if (!a_.eval.empty()) load_held_out(model);
    if (std::error_code none;
        leads() && !a_.report.empty() && !std::filesystem::is_fifo(a_.report, none))
      const PendingFile trial(a_.report);
  }

  Exit run() {
    introduce();
    const bool is_terminal = leads() && isatty(STDERR_FILENO) && (a_.json || isatty(STDOUT_FILENO));
    bar_.emplace(console_, is_terminal, job_.trainer().steps_done(), job_.last_step());
    bool is_done = false;
    try {
      is_done = job_.run(held_out_ ? &*held_out_ : nullptr);
    } catch (const Error&) {
      write_page();
      throw;
    }
    std::signal(SIGPIPE, SIG_IGN);  // A closed pipe may be what has stopped it.
    bar_.reset();
    const auto checkpoint = job_.last_checkpoint();
    if (checkpoint) {
      console_.say("{} holds step {}", checkpoint->first.string(), checkpoint->second);
      console_["checkpoint"] = checkpoint->first.string();
    }
    report_loss_scale();
    write_page();
    if (is_done) return console_.finish();
    if (checkpoint) console_.say("interrupted; go on with --resume {}", checkpoint->first.string());
    const Exit status = console_.finish(Exit::interrupted);
    // The first process to exit with that status ends the others, which may still be writing.
    std::cout.flush();
    if (mpi_world()) mpi_world()->any(false);
    return status;
  }

 private:
  JobOptions job_options() {
    const auto warn_below_bar = [this](const std::string& text) {
      if (bar_) bar_->end_line();
      warn(text);
    };
    return {.checkpoint = a_.checkpoint,
            .resume = a_.resume,
            .output = a_.output,
            .own_passes = own_passes(a_),
            .device = {.threads = a_.threads, .warn = warn_below_bar},
            .collective = mpi_world(),
            .stepped = [this](int64_t step, double loss) { show_step(step, loss); },
            .evaluated = [this](int64_t step, const Evaluation& x) { show_evaluation(step, x); },
            .wrote = [this](const std::filesystem::path& path) { say("wrote " + path.string()); },
            .weights = a_.weights};
  }

  void load_held_out(Graph model) {
    Tensors& arrays = held_out_.emplace(load_inputs(a_.eval, model));
    if (const auto appended = job_.settings().appended_loss(model))
      model.add_input(appended->labels, {DType::float32});
    for (const std::string& text : drop_spare_arrays(arrays, model)) {
      if (leads()) note(str("{}: {}", a_.eval, text));
    }
  }

  void introduce() {
    const Trainer& trainer = job_.trainer();
    if (const std::vector<std::string>& names = trainer.parameters(); !names.empty()) {
      constexpr size_t kMostNamed = 12;
      console_["parameters"] = names;
      console_.say(
          "{}: {}", counted(names.size(), "parameter"),
          names.size() <= kMostNamed ? join(names) : str("{} ... {}", names.front(), names.back()));
    }
    for (const std::string& text : job_.notes()) {
      if (leads()) note(text);
    }
    console_["first_step"] = trainer.steps_done() + 1;
    console_["losses"] = Json::array();
    if (!a_.resume.empty()) console_.say("resuming after step {}", trainer.steps_done());
  }

  void say(const std::string& line) {
    if (bar_) bar_->end_line();
    console_.say("{}", line);
  }

  void show_step(int64_t step, double loss) {
    if (a_.json || !a_.report.empty()) console_["losses"].push_back(loss);
    if (bar_) bar_->show(step, loss);
  }

  void show_evaluation(int64_t step, const Evaluation& evaluation) {
    const auto& [loss, accuracy] = evaluation;
    Json entry = {{"step", step}, {"loss", loss}};
    if (accuracy) entry["accuracy"] = *accuracy;
    console_["evaluations"].push_back(entry);
    say(str("held out, after {}: loss {:.5g}{}", counted(step, "step"), loss,
            accuracy ? str(", accuracy {:.1f}%", 100 * *accuracy) : ""));
  }

  void report_loss_scale() {
    const std::optional<Tensor> scale = job_.trainer().state(StateRole::loss_scale);
    const std::optional<Tensor> skipped = job_.trainer().state(StateRole::skipped_steps);
    if (!scale || !skipped) return;
    console_["loss_scale"] = scale->at(0);
    console_["skipped_steps"] = skipped->int_at(0);
    console_.say("loss scale {}; {} skipped for overflow", scale->at(0),
                 counted(skipped->int_at(0), "step"));
  }

  void write_page() {
    bar_.reset();
    if (leads() && !a_.report.empty()) write_report(console_, a_, console_.json());
  }

  const Arguments& a_;
  Console console_;
  std::optional<ProgressBar> bar_;
  TrainingJob job_;
  std::optional<Tensors> held_out_;
};

}  // namespace

Exit train_command(const Arguments& arguments) {
  // MPI takes stdio's lock in a fork, so a full pipe would hold up the saving of a checkpoint.
  std::ios::sync_with_stdio(false);
  if (!arguments.steps && !arguments.epochs && arguments.resume.empty())
    fail("--steps or --epochs is required");
  const std::shared_ptr<Collective> world = mpi_world();
  try {
    const Graph model = load_model(arguments.model);
    spare_weights(model, arguments.report);
    return Training(arguments, model).run();
  } catch (const Error& error) {
    if (!world) throw;
    fail("on rank {}: {}", world->rank(), error.what());
  }
}

}  // namespace solder::cli
