#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace solder::cli {

/// Every command's arguments, as parsed. A command reads those that it declares.
struct Arguments {
  std::string model;
  std::string other_model;
  std::string output;
  std::string data;
  bool json = false;

  std::string device = "cpu";
  int threads = 0;
  bool tf32 = false;
  uint64_t seed = 0;
  std::vector<std::string> shapes;

  std::vector<std::string> passes;
  std::vector<std::string> skip;
  std::vector<std::string> options;
  std::vector<std::string> plugins;
  std::vector<std::string> rules;
  std::vector<std::string> plugin_passes;  ///< What the plugins added, once they are loaded.
  std::string target = "solder";
  int opset = 0;
  bool no_verify = false;
  bool repro_inputs = false;
  bool no_optimize = false;
  std::vector<std::string> keep;
  bool freeze_weights = false;
  bool explain = false;
  std::string report;
  std::string dump;

  std::string precision = "fp32";
  std::optional<int> fp8_window;
  std::optional<int> fp8_margin;
  bool fp8_power_of_two = false;
  std::vector<std::string> fp8_exclude;
  std::string fp8_master;

  std::string loss;
  std::vector<std::string> parameters;
  std::string optimizer;
  std::optional<double> learning_rate;
  int steps = 1;
  std::string loss_output;
  std::string labels;
  std::optional<int64_t> ignore_index;
  std::optional<int64_t> class_axis;
  std::vector<std::string> frozen;
  std::optional<double> momentum;
  std::optional<double> weight_decay;
  std::optional<double> clip_norm;

  int train_steps = 0;
  int epochs = 0;
  int batch_size = 0;
  int accumulate = 1;
  bool no_shuffle = false;
  int warmup_steps = 0;
  std::string decay = "none";
  int decay_steps = 0;
  std::string eval;
  int eval_every = 0;
  std::string checkpoint;
  int checkpoint_every = 0;
  std::string resume;
  bool eval_mode = false;

  std::optional<double> rtol;
  std::optional<double> atol;
  int warmup = 3;
  int repeat = 20;
  bool profile = false;
  std::string trace;
  bool text = false;
  bool dot = false;
  double dropout = 0.1;
};

enum class Exit : uint8_t { done = 0, differ = 1, refused = 2, interrupted = 130 };

/// Throws if a file that the command would write is one that it reads, other than a model in place.
void check_paths(const Arguments& arguments, bool output_is_model);

Exit optimize_command(const Arguments& arguments);
Exit verify_command(const Arguments& arguments);
Exit grad_command(const Arguments& arguments);
Exit train_command(const Arguments& arguments);
Exit run_command(const Arguments& arguments);
Exit bench_command(const Arguments& arguments);
Exit show_command(const Arguments& arguments);
Exit example_command(const Arguments& arguments);
Exit passes_command(const Arguments& arguments);
Exit ops_command(const Arguments& arguments);

}  // namespace solder::cli
