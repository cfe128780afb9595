// solder run, solder bench.
#include <algorithm>
#include <array>
#include <chrono>

#include "common.h"
#include "solder/ir/file.h"
#include "solder/ir/io.h"
#include "solder/ir/text.h"
#include "solder/runtime/data.h"
#include "solder/runtime/overflow.h"
#include "solder/runtime/training_job.h"

namespace solder::cli {
namespace {

/// Throws if `-o` would make a folder of what reads as a file, or cost a file that is read.
void check_output_folder(const Arguments& a) {
  namespace fs = std::filesystem;
  std::error_code none;
  if (fs::is_directory(a.output, none)) {
    for (const std::string& read : {a.data, a.model}) {
      const fs::path file = fs::weakly_canonical(read, none);
      if (matches_glob("output_*.pb", file.filename()) &&
          is_same_file(file.parent_path(), a.output))
        fail("cannot write {}: this command reads {}", a.output, read);
    }
    return;
  }
  if (has_extension(a.output, ".npz")) return;
  if (names_a_format(a.output))
    fail("cannot write {}: outputs go to an .npz file or a folder, not to a {} file", a.output,
         fs::path(a.output).extension().string());
  if (fs::exists(a.output, none))
    fail("cannot write {}: it is neither an .npz file nor a folder", a.output);
}

struct Contestant {
  const char* name;
  Executor executor;
  std::vector<double> milliseconds;

  double time_step() {
    const auto start = std::chrono::steady_clock::now();
    executor.step();
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
        .count();
  }
};

void report(Console& console, const Contestant& contestant, double peak_flops) {
  const double median = median_of(contestant.milliseconds);
  const auto [least, most] = std::ranges::minmax(contestant.milliseconds);
  const PlanSummary& plan = contestant.executor.plan_summary();
  const double rate = plan.flops / median * 1e3;
  Json& entry = console[contestant.name] = {{"median_ms", median},
                                            {"min_ms", least},
                                            {"max_ms", most},
                                            {"peak_bytes", plan.peak_bytes},
                                            {"arena_bytes", plan.arena_bytes},
                                            {"kernels", plan.kernels},
                                            {"gflop", plan.flops / 1e9}};
  if (peak_flops > 0) entry["share_of_peak"] = rate / peak_flops;
  console.say("{:<12}{:>11.3f}{:>11.3f}{:>11.3f}{:>9.1f}{:>9}{:>9.1f}{:>9}", contestant.name,
              median, least, most, rate / 1e9,
              peak_flops > 0 ? str("{:.1f}%", 100 * rate / peak_flops) : "-",
              static_cast<double>(plan.peak_bytes) / (1 << 20), plan.kernels);
}

}  // namespace

Exit run_command(const Arguments& arguments) {
  Console console(arguments);
  check_output_folder(arguments);
  const auto device = device_of(arguments);
  Graph graph = load_model(arguments.model);
  spare_weights(graph, arguments.output);
  if (!arguments.weights.empty())
    std::ranges::for_each(load_weights(graph, arguments.weights), note);
  prepare(graph, arguments);
  const Tensors inputs = data_of(arguments, graph);
  const TensorNames own_halves = half_tensors(graph);
  optimize(graph, options_of(arguments));
  const ExecutorOptions options{.seed = arguments.random_seed(),
                                .skipped = arguments.skipped_in_plans()};
  OverflowCheck overflow(graph, own_halves, device, options);
  Executor executor(overflow.graph(), device, options);
  const Tensors outputs = executor.run(inputs);
  overflow.after_step(executor, inputs);
  save_outputs(outputs, arguments.output, graph);
  for (const auto& [name, tensor] : outputs) {
    console["outputs"][name] = {{"type", to_string(tensor.dtype())}, {"shape", tensor.sizes()}};
    console.say("{}: {}", name, Type::of(tensor));
  }
  console.say("wrote {}", arguments.output);
  return console.finish();
}

Exit bench_command(const Arguments& arguments) {
  Console console(arguments);
  const auto device = device_of(arguments);
  Graph original = load_model(arguments.model);
  spare_weights(original, arguments.trace);
  prepare(original, arguments);
  const Tensors inputs = generate_inputs(original, sizes_of(arguments), arguments.random_seed(),
                                         data_of(arguments, original));
  Graph optimized = original;
  const OptimizeOptions passes = options_of(arguments);
  optimize(optimized, passes);
  if (!passes.conversions.empty()) PassManager(passes.conversions).apply(original);

  const ExecutorOptions options{.seed = arguments.random_seed(),
                                .carry_state = !state_of(original).empty(),
                                .skipped = arguments.skip};
  ExecutorOptions as_it_is = options;
  as_it_is.skipped = unfused(arguments.skip);
  std::array<Contestant, 2> contestants = {{{"unoptimized", Executor(original, device, as_it_is)},
                                            {"optimized", Executor(optimized, device, options)}}};
  for (Contestant& contestant : contestants) contestant.executor.set_inputs(inputs);
  // They take turns, with each other and with the measurement of the peak, so that a change in the
  // machine's speed affects all alike.
  constexpr double kMillisecondsPerPeak = 100;
  std::vector<double> peaks;
  std::vector<double> speedups;
  double since_peak = kMillisecondsPerPeak;
  for (int round = -arguments.untimed_runs; round < arguments.repeat; ++round) {
    const std::array times = {contestants[0].time_step(), contestants[1].time_step()};
    if (round < 0) continue;
    for (size_t i = 0; i < times.size(); ++i) contestants[i].milliseconds.push_back(times[i]);
    speedups.push_back(times[0] / times[1]);
    since_peak += times[0] + times[1];
    if (since_peak < kMillisecondsPerPeak) continue;
    peaks.push_back(device->measure_peak_flops());
    since_peak = 0;
  }
  const double peak = median_of(peaks);

  console["device"] = device->name();
  for (const auto& [name, tensor] : inputs) console.say("{}: {}", name, Type::of(tensor));
  console.say("{:<12}{:>11}{:>11}{:>11}{:>9}{:>9}{:>9}{:>9}", "", "median ms", "min ms", "max ms",
              "GFLOP/s", "of peak", "MiB", "kernels");
  for (const Contestant& contestant : contestants) report(console, contestant, peak);
  console["speedup"] = median_of(speedups);
  console.say("speed-up: {:.3f}x on {}", median_of(speedups), device->name());
  if (peak > 0) {
    console["peak_gflops"] = peak / 1e9;
    console.say("measured multiply-add peak: {:.1f} GFLOP/s (at best {:.1f})", peak / 1e9,
                std::ranges::max(peaks) / 1e9);
  }
  if (arguments.profile) report_profile(console, contestants[1].executor, arguments.repeat);
  if (!arguments.trace.empty()) {
    Json events = Json::array();
    for (int lane = 0; lane < 2; ++lane) {
      for (const Json& event :
           trace_events(contestants[lane].executor, contestants[lane].name, lane))
        events.push_back(event);
    }
    write_file(arguments.trace,
               Json{{"traceEvents", events}}.dump(-1, ' ', false, Json::error_handler_t::replace));
    console.say("wrote {}", arguments.trace);
  }
  return console.finish();
}

}  // namespace solder::cli
