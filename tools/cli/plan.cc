// solder plan.
#include <algorithm>
#include <sstream>

#include "report.h"
#include "solder/ir/io.h"

namespace solder::cli {
namespace {

double mebibytes(size_t bytes) { return static_cast<double>(bytes) / (1 << 20); }

Json describe(const PlannedLaunch& planned) {
  const Launch& launch = planned.launch;
  const auto unless_library = [&](int64_t count) {
    return launch.threads > 0 ? Json(count) : Json();
  };
  return {{"op", planned.op},
          {"nodes", planned.nodes},
          {"kind", to_string(launch.kind)},
          {"kernel", launch.kernel},
          {"flops", launch.flops},
          {"bytes", launch.bytes},
          {"blocks", unless_library(launch.blocks)},
          {"threads", unless_library(launch.threads)},
          {"stream", planned.stream},
          {"start_ms", 1e3 * planned.start},
          {"estimated_ms", 1e3 * planned.seconds},
          {"live_bytes", planned.live_bytes}};
}

/// A row for each op and kind, the longest first.
void report_time(Console& console, const StepPlan& plan) {
  struct Total {
    std::string op;
    Launch::Kind kind;
    size_t launches = 0;
    double seconds = 0, flops = 0, bytes = 0;

    void add(const PlannedLaunch& planned) {
      ++launches;
      seconds += planned.seconds;
      flops += planned.launch.flops;
      bytes += static_cast<double>(planned.launch.bytes);
    }
  };
  std::vector<Total> totals;
  Total all{"all"};
  for (const PlannedLaunch& planned : plan.launches) {
    const auto known = std::ranges::find_if(totals, [&](const Total& total) {
      return total.op == planned.op && total.kind == planned.launch.kind;
    });
    (known != totals.end() ? *known : totals.emplace_back(planned.op, planned.launch.kind))
        .add(planned);
    all.add(planned);
  }
  std::ranges::stable_sort(totals, std::greater(), &Total::seconds);
  const auto row = [&](const Total& t, const char* kind) {
    console.say("{:<30}{:<12}{:>9}{:>11.3f}{:>11.1f}{:>14.3f}{:>7.1f}%", t.op, kind, t.launches,
                t.flops / 1e9, t.bytes / 1e6, 1e3 * t.seconds,
                all.seconds > 0 ? 100 * t.seconds / all.seconds : 0.0);
  };
  console.say("{:<30}{:<12}{:>9}{:>11}{:>11}{:>14}{:>8}", "op", "kind", "launches", "GFLOP", "MB",
              "estimated ms", "share");
  for (const Total& total : totals) row(total, to_string(total.kind));
  row(all, "");
  console["estimated_ms"] = 1e3 * plan.estimated_seconds();
}

void report_collectives(Console& console, const StepPlan& plan, int ranks) {
  const double all = plan.collective_seconds();
  const double hidden = plan.overlapped_seconds();
  console["ranks"] = ranks;
  console["collective_ms"] = 1e3 * all;
  console["overlapped_ms"] = 1e3 * hidden;
  console.say(
      "on one of {} ranks, {:.3f} of the collectives' {:.3f} ms overlap other work, so a step "
      "takes an estimated {:.3f} ms",
      ranks, 1e3 * hidden, 1e3 * all, 1e3 * plan.estimated_seconds());
}

void report_memory(Console& console, const StepPlan& plan, size_t capacity) {
  console.say("{:<30}{:>12}", "memory", "MiB");
  for (const auto& [name, bytes] : {std::pair("weights", plan.weight_bytes),
                                    {"state", plan.state_bytes},
                                    {"inputs", plan.input_bytes},
                                    {"arena", plan.arena_bytes},
                                    {"workspace", plan.workspace_bytes}}) {
    console["memory"][name] = bytes;
    console.say("{:<30}{:>12.1f}", name, mebibytes(bytes));
  }
  console["peak_bytes"] = plan.peak_bytes();
  console.say("{:<30}{:>12.1f}", "peak", mebibytes(plan.peak_bytes()));
  const auto fullest = std::ranges::max_element(plan.launches, {}, &PlannedLaunch::live_bytes);
  if (fullest != plan.launches.end() && !fullest->nodes.empty())
    console.say("the arena is fullest during {}, at '{}'", fullest->op, fullest->nodes.back());
  if (capacity == 0) return;
  console["device_bytes"] = capacity;
  console.say("that {} the GPU's {:.0f} MiB",
              plan.peak_bytes() <= capacity ? "fits" : "does not fit", mebibytes(capacity));
}

}  // namespace

Exit plan_command(const Arguments& arguments) {
  Console console(arguments);
  const std::string gpu = arguments.gpu.value_or(arguments.device == "cuda" ? "h100" : "");
  const auto device =
      arguments.chosen_device({.threads = arguments.threads, .warn = warn, .gpu = gpu});
  Graph graph = load_model(arguments.model);
  spare_weights(graph, arguments.report);
  prepare(graph, arguments);
  if (arguments.chosen_optimizer() || arguments.loss) make_training_graph(graph, arguments);
  const PlanOptions options{.sizes = sizes_of(arguments),
                            .inputs = data_of(arguments, graph),
                            .skipped = arguments.skipped_in_plans(),
                            .recomputing = arguments.recomputing(),
                            .ranks = arguments.ranks,
                            .shards_optimizer = arguments.shard_optimizer.value_or(false)};
  const StepPlan plan = optimize_and_plan(graph, options_of(arguments), *device, options);

  console["device"] = device->name();
  if (!gpu.empty()) console["gpu"] = gpu;
  if (arguments.text) {
    std::istringstream lines(to_string(plan));
    console["text"] = lines.str();
    for (std::string line; std::getline(lines, line);) console.say("{}", line);
  }
  console["inputs"] = Json::object();
  for (const auto& [name, type] : plan.inputs) {
    console["inputs"][name] = type.sizes();
    console.say("{}: {}", name, type);
  }
  report_time(console, plan);
  if (options.ranks > 1) report_collectives(console, plan, options.ranks);
  console.say("");
  report_memory(console, plan, device->traits().memory_bytes);
  Json& launches = console["launches"] = Json::array();
  for (const PlannedLaunch& launch : plan.launches) launches.push_back(describe(launch));

  Exit status = Exit::done;
  if (arguments.verifies_plan) {
    const OptimizeReport report = verify_lowering(graph, *device, options, arguments.random_seed());
    report_verdict(console, report.verdict);
    if (report.culprit) report_culprit(console, *report.culprit);
    if (report.is_rejected) status = Exit::differ;
  }
  if (!arguments.report.empty()) write_report(console, arguments, console.json());
  return console.finish(status);
}

}  // namespace solder::cli
