#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "solder/runtime/settings.h"

namespace solder::cli {

/// Every command's arguments, as parsed. A command reads those that it declares.
struct Arguments : Settings {
  std::string model;
  std::string other_model;
  std::string output;
  std::string data;
  std::string weights;
  bool json = false;

  int threads = 0;
  std::vector<std::string> shapes;

  std::vector<std::string> plugins;
  std::vector<std::string> rules;
  std::vector<std::string> plugin_passes;  ///< What the plugins added, once they are loaded.
  std::string target = "solder";
  int opset = 0;
  bool no_verify = false;
  bool repro_inputs = false;
  bool explain = false;
  std::string report;
  std::string dump;

  int verified_steps = 1;

  std::string eval;
  std::string checkpoint;
  std::string resume;

  std::optional<double> rtol;
  std::optional<double> atol;
  int untimed_runs = 3;
  int repeat = 20;
  bool profile = false;
  std::string trace;
  std::optional<std::string> gpu;
  int ranks = 1;
  bool verifies_plan = false;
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
Exit plan_command(const Arguments& arguments);
Exit show_command(const Arguments& arguments);
Exit example_command(const Arguments& arguments);
Exit passes_command(const Arguments& arguments);
Exit ops_command(const Arguments& arguments);

}  // namespace solder::cli
