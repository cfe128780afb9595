// The command line's grammar.
#include <CLI/CLI.hpp>
#include <csignal>
#include <iostream>

#include "arguments.h"
#include "solder/ir/file.h"
#include "solder/ir/text.h"
#include "solder/passes/pass.h"
#include "solder/runtime/version.h"

namespace solder::cli {
namespace {

class Grammar {
 public:
  Grammar()
      : app_("Solder fuses ONNX graphs, forward and backward, and checks the result.", "solder") {
    app_.set_version_flag("--version", [] { return to_string(version()); });
    app_.footer(
        "MODEL is ONNX, binary or text. DATA is an .npz, .npy, .safetensors or .jsonl file, or a "
        "folder of .npy or "
        "input_K.pb files.\n"
        "Exit status: 0 done, 1 the results differ, 2 refused.");
    app_.require_subcommand(0, 1);
    declare_optimizing();
    declare_training();
    declare_running();
    declare_inspecting();
  }

  Exit run(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::Success& request) {
      app_.exit(request);
      return Exit::done;
    } catch (const CLI::ParseError& error) {
      fail("{} (see solder {}--help)", error.what(),
           app_.get_subcommands().empty() ? "" : app_.get_subcommands()[0]->get_name() + " ");
    }
    for (const std::string& plugin : a_.plugins)
      std::ranges::move(load_plugin(plugin), std::back_inserter(a_.plugin_passes));
    if (chosen_ != example_command) check_paths(a_, chosen_ != run_command);
    if (chosen_ != run_command && chosen_ != train_command) refuse_misleading_model_name(a_.output);
    if (chosen_) return chosen_(a_);
    std::cerr << app_.help();
    return Exit::refused;
  }

 private:
  using Command = Exit (*)(const Arguments&);

  void command(const char* name, const char* summary, Command action) {
    current_ = app_.add_subcommand(name, summary)->callback([this, action] { chosen_ = action; });
    flag("--json", a_.json, "Print one JSON object on stdout, and all else on stderr");
    option("--plugin", a_.plugins, "LIB", "Load a library of passes, ops and kernels")
        ->allow_extra_args(false);
  }
  template <class T>
  CLI::Option* option(const char* name, T& value, const char* type, const char* summary) {
    return current_->add_option(name, value, summary)->type_name(type);
  }
  void flag(const char* name, bool& value, const char* summary) {
    current_->add_flag(name, value, summary);
  }
  CLI::Option* flag(const char* name, Settings::Flag& value, const char* summary, bool to = true) {
    return current_->add_flag_callback(name, [&value, to] { value = to; }, summary);
  }
  void list(const char* name, std::vector<std::string>& values, const char* type,
            const char* summary) {
    option(name, values, type, summary)->delimiter(',')->allow_extra_args(false);
  }
  void count(const char* name, int& value, int least, const char* summary) {
    option(name, value, "N", summary)
        ->check(CLI::Range(least, INT32_MAX).description(""))
        ->capture_default_str();
  }
  CLI::Option* positive(const char* name, Settings::Integer& value, const char* summary,
                        int least = 1) {
    return option(name, value, "N", summary)->check(CLI::Range(least, INT32_MAX).description(""));
  }
  void model() { option("MODEL", a_.model, "", "The model")->required(); }
  CLI::Option* output(const char* summary) {
    return option("-o,--output", a_.output, "OUT", summary);
  }
  void weights() {
    option("--weights", a_.weights, "FILE",
           "A .safetensors file of weights to use, by the module's names");
  }
  void shapes() {
    list("--shape", a_.shapes, "NAME=AxB", "The sizes of an input that is generated");
  }
  void seed() {
    const auto set = [this](uint64_t seed) { a_.seed = static_cast<int64_t>(seed); };
    current_
        ->add_option_function<uint64_t>("--seed", set,
                                        "Seeds dropout masks and generated values (default: 0)")
        ->type_name("N");
  }
  void device() {
    option("--device", a_.device, "NAME", "cpu (default), cuda or reference");
    flag("--tf32", a_.tf32, "On cuda, let products round their operands to TF32");
    flag("--tune", a_.tune, "On cuda, time the ways to run each kernel, and remember the fastest");
    option("--threads", a_.threads, "N", "Threads on the cpu device (default: one for each core)")
        ->check(CLI::Range(1, 1024).description(""));
    seed();
  }
  void passes() {
    list("--passes", a_.passes, "A,B", "Run only these passes, and those they need");
    list("--skip", a_.skip, "A,B", "Leave these passes out");
    list("--keep", a_.keep, "GLOB,...", "Nodes that no rewrite may touch, by name or by output");
    flag("--freeze-weights", a_.freeze_weights, "Make constants of inputs that have a default");
    option("--option", a_.option, "PASS.NAME=VALUE", "Set an option of a pass")
        ->allow_extra_args(false);
    option("--rules", a_.rules, "FILE", "Pairs of ONNX functions: a source and its replacement")
        ->allow_extra_args(false);
    option("--precision", a_.precision, "NAME",
           "Convert a float32 model: fp16, bf16, fp8 for its linear layers, or bf16+fp8")
        ->check(CLI::IsMember({"fp32", "fp16", "bf16", "fp8", "bf16+fp8"}).description(""));
    option("--fp8-window", a_.fp8_window, "N", "Steps of amax history (default: 16)");
    option("--fp8-margin", a_.fp8_margin, "N", "Powers of two of headroom (default: 0)");
    flag("--fp8-power-of-two", a_.fp8_power_of_two, "Round each scale down to a power of two");
    list("--fp8-exclude", a_.fp8_exclude, "GLOB,...",
         "Layers to leave out, by weight, bias or node");
    option("--fp8-master", a_.fp8_master, "NAME", "Weights in fp32 (default) or scaled fp16")
        ->check(CLI::IsMember({"fp32", "fp16"}).description(""));
  }
  void memory() {
    flag("--shard-optimizer", a_.shard_optimizer,
         "Give each process only its part of the optimizer's state");
    flag("--recompute", a_.recompute, "Keep few activations, and compute the rest again");
    option("--memory-limit", a_.memory_limit, "SIZE",
           "Recompute as little as fits a step into this, such as 40GiB")
        ->transform(CLI::AsSizeValue(true).description(""));
  }
  void tolerances() {
    option("--rtol", a_.rtol, "R",
           "Tolerance relative to the largest expected value (default: 1e-4; 2e-2 in 16 bits; 0.25 "
           "in FP8)")
        ->check(CLI::NonNegativeNumber.description(""));
    option("--atol", a_.atol, "A", "Absolute tolerance (default: 1e-6)")
        ->check(CLI::NonNegativeNumber.description(""));
  }
  void gradient(const char* optimizer_summary) {
    option("--loss", a_.loss, "NAME",
           "The scalar to minimize (default: the output 'loss', or the only scalar one); or "
           "cross-entropy or mse, to append that");
    option("--loss-output", a_.loss_output, "NAME",
           "The output that it is appended to (default: the only one, or 'logits')");
    option("--labels", a_.labels, "NAME", "The array that it is compared with (default: labels)");
    option("--ignore-index", a_.ignore_index, "N", "A label that does not count (default: -100)");
    option("--class-axis", a_.class_axis, "N",
           "Of that output (default: 1 or the last, whichever fits the labels)");
    list("--params", a_.params, "GLOB,...",
         "What to train (default: the weights that the loss depends on)");
    list("--freeze", a_.freeze, "GLOB,...", "What not to train");
    list("--padding-row", a_.padding_row, "NAME=INDEX|none",
         "The row of an embedding that gets no gradient");
    flag("--as-exported", a_.as_exported,
         "Train the graph as it is, even where PyTorch would train its module otherwise");
    option("--optimizer", a_.optimizer, "NAME", optimizer_summary)
        ->check(CLI::IsMember({"sgd", "adamw"}));
    option("--lr", a_.lr, "R", "The learning rate (default: 0.001)");
    option("--momentum", a_.momentum, "M", "For sgd (default: 0)");
    option("--weight-decay", a_.weight_decay, "D", "For adamw (default: 0.01)");
    option("--clip-norm", a_.clip_norm, "C", "Scale the gradients down to this global norm");
  }

  void declare_optimizing() {
    command("optimize", "Fuse a model, check the result and write it", optimize_command);
    model();
    output("Where to write the optimized model")->required();
    flag("--no-verify", a_.no_verify, "Do not run the two graphs to compare them");
    option("--inputs", a_.data, "DATA", "Inputs to verify on; any that are missing are generated");
    flag("--repro-inputs", a_.repro_inputs, "Let a reproducer hold values that come from --inputs");
    flag("--explain", a_.explain, "List each near miss, and why it was not fused");
    option("--report", a_.report, "FILE.html", "Write a page that shows what was done");
    option("--dump", a_.dump, "FOLDER", "Write the graph as text after each pass");
    option("--target", a_.target, "NAME",
           "solder: fused ops as functions; onnx: standard ops only; ort: also ONNX Runtime's own")
        ->check(CLI::IsMember({"solder", "onnx", "ort"}).description(""))
        ->capture_default_str();
    option("--opset", a_.opset, "N", "Raise the model's opset")
        ->check(CLI::PositiveNumber.description(""));
    list("--shape", a_.shapes, "NAME=AxB", "Pin an input's dynamic axes to these sizes");
    passes();
    tolerances();
    device();

    command("verify", "Run two models as they are and compare their outputs", verify_command);
    option("A", a_.model, "", "The model that gives the expected values")->required();
    option("B", a_.other_model, "", "The model to check")->required();
    option("--inputs", a_.data, "DATA", "Inputs; any that are missing are generated");
    count("--steps", a_.verified_steps, 1, "Steps to compare; a graph with an optimizer trains");
    tolerances();
    shapes();
    device();
  }

  void declare_training() {
    command("grad", "Write a model's training graph, unfused", grad_command);
    model();
    output("Where to write the training graph")->required();
    gradient("Output each W.next, instead of W.grad");

    command("train", "Train a model", train_command);
    model();
    option("--data", a_.data, "DATA", "The model's inputs, and any labels")->required();
    weights();
    list("--pad", a_.pad, "NAME=VALUE",
         "What to pad examples of uneven length with (default: the model tells)");
    CLI::Option* steps =
        positive("--steps", a_.steps, "Where to stop, counted from the start of training");
    positive("--epochs", a_.epochs, "The same, in passes over the data")->excludes(steps);
    positive("--batch-size", a_.batch_size,
             "Rows in a batch, of all processes (default: all of DATA)");
    positive("--accumulate", a_.accumulate, "Batches in a step");
    flag("--split-statistics", a_.split_statistics,
         "Let a batch norm see only its part of a batch that is taken in parts");
    flag("--no-shuffle", a_.shuffle, "Take the rows in order", false);
    positive("--warmup", a_.warmup, "Steps over which the rate rises", 0);
    option("--decay", a_.decay, "NAME", "How it then falls to 0: none (default), linear or cosine");
    positive("--decay-steps", a_.decay_steps, "The step by which it has (default: the last)");
    CLI::Option* eval =
        option("--eval", a_.eval, "DATA", "Report loss and accuracy on this, before and after");
    positive("--eval-every", a_.eval_every, "Also every N steps")->needs(eval);
    option("--checkpoint", a_.checkpoint, "FILE", "Save all state here at the end, or on Ctrl-C");
    positive("--checkpoint-every", a_.checkpoint_every,
             "Also every N steps (default: every ten minutes)");
    option("--resume", a_.resume, "FILE",
           "Go on from this checkpoint, with each setting that is not given");
    option("--report", a_.report, "FILE.html", "Write a page with the loss curve");
    gradient("The optimizer (default: sgd)");
    output("Where to write MODEL with the trained weights; to a .safetensors, those alone");
    CLI::Option* eval_mode = flag(
        "--eval-mode", a_.training_mode,
        "Write it with dropout off, and batch norms on their running statistics (default)", false);
    flag("--training-mode", a_.training_mode, "Write it in the mode that it trained in")
        ->excludes(eval_mode);
    flag("--no-optimize", a_.optimize, "Train the graph unfused", false);
    option("--timeout", a_.timeout, "SECONDS",
           "How long a process waits for the others before it ends the job (default: 600)");
    memory();
    passes();
    device();
  }

  void declare_running() {
    command("run", "Run a model on data", run_command);
    model();
    option("--inputs", a_.data, "DATA", "The model's inputs")->required();
    output("An .npz file, or else a folder for output_K.pb files")->required();
    weights();
    flag("--no-optimize", a_.optimize, "Run the graph unfused", false);
    passes();
    device();

    command("bench", "Time a model, optimized and as it is", bench_command);
    model();
    option("--inputs", a_.data, "DATA", "Inputs; any that are missing are generated");
    count("--warmup", a_.untimed_runs, 0, "Untimed runs");
    count("--repeat", a_.repeat, 1, "Timed runs");
    flag("--profile", a_.profile, "Also time each op of the optimized graph");
    option("--trace", a_.trace, "FILE", "Write both graphs' kernels as a Chrome or Perfetto trace");
    passes();
    shapes();
    device();

    command("plan", "List a step's launches, its memory and an estimate of its time", plan_command);
    model();
    option("--gpu", a_.gpu, "NAME",
           "With --device cuda, which needs none: a100, h100 (default) or h200");
    option("--inputs", a_.data, "DATA", "Inputs whose sizes to plan for");
    flag("--text", a_.text, "Also list the graph after the device's passes");
    flag("--verify", a_.verifies_plan, "Run the graph before and after those passes, and compare");
    option("--report", a_.report, "FILE.html", "Write a page that draws the time and the memory");
    flag("--no-optimize", a_.optimize, "Plan the graph unfused", false);
    gradient("Plan a step of training with this optimizer, as if grad had written the graph");
    count("--ranks", a_.ranks, 1, "Plan for one of so many processes, with the sizes that it gets");
    memory();
    passes();
    shapes();
    device();
  }

  void declare_inspecting() {
    command("show", "Summarize a model, or list its graph", show_command);
    model();
    flag("--text", a_.text, "List every node, with the types that Solder infers");
    current_->add_flag("--dot", a_.dot, "Print the graph for Graphviz")->excludes("--text");

    command("example", "Write one of the built-in example models", example_command);
    option("NAME", a_.model, "",
           "feedforward, or feedforward-{pre,post,none}-res{0,1}-drop{0,1}{0,1}")
        ->required();
    output("Where to write the model")->required();
    list("--shape", a_.shapes, "x=AxBxC",
         "The input's sizes (default: 2x768x768); the hidden size is 4C");
    option("--dropout", a_.dropout, "R", "The dropout ratio")->capture_default_str();
    seed();

    command("passes", "List the passes", passes_command);
    command("ops", "List the ops that Solder has a definition for", ops_command);
  }

  CLI::App app_;
  CLI::App* current_ = nullptr;
  Arguments a_;
  Command chosen_ = nullptr;
};

}  // namespace
}  // namespace solder::cli

int main(int argc, char** argv) {
  std::signal(SIGXFSZ,
              SIG_IGN);  // A file that grows past its limit is then an error like any other.
  try {
    return static_cast<int>(solder::cli::Grammar().run(argc, argv));
  } catch (const std::bad_alloc&) {
    std::cerr << "solder: out of memory\n";
  } catch (const std::exception& error) {
    std::cerr << "solder: " + solder::printable(error.what()) + '\n';
  }
  return static_cast<int>(solder::cli::Exit::refused);
}
