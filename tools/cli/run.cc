// solder run, solder bench.
#include <algorithm>
#include <array>
#include <chrono>

#include "common.h"
#include "solder/ir/io.h"
#include "solder/runtime/data.h"

namespace solder::cli {
namespace {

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

/// Returns the median.
double report(Console& console, Contestant& contestant, double peak_flops) {
  std::vector<double>& times = contestant.milliseconds;
  std::ranges::sort(times);
  const double median = (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;
  const PlanSummary& plan = contestant.executor.plan_summary();
  const double rate = plan.flops / median * 1e3;
  Json& entry = console[contestant.name] = {
      {"median_ms", median},           {"min_ms", times.front()}, {"max_ms", times.back()},
      {"peak_bytes", plan.peak_bytes}, {"kernels", plan.kernels}, {"gflop", plan.flops / 1e9}};
  if (peak_flops > 0) entry["share_of_peak"] = rate / peak_flops;
  console.say("{:<12}{:>11.3f}{:>11.3f}{:>11.3f}{:>9.1f}{:>9}{:>9.1f}{:>9}", contestant.name,
              median, times.front(), times.back(), rate / 1e9,
              peak_flops > 0 ? str("{:.1f}%", 100 * rate / peak_flops) : "-",
              static_cast<double>(plan.peak_bytes) / (1 << 20), plan.kernels);
  return median;
}

}  // namespace

Exit run_command(const Arguments& arguments) {
  Console console(arguments);
  const auto device = device_of(arguments);
  Graph graph = load_model(arguments.model);
  const Tensors inputs = data_of(arguments, graph);
  if (!arguments.no_optimize) optimize(graph, arguments);
  const Tensors outputs = Executor(graph, device, {arguments.seed}).run(inputs);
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
  const Graph original = load_model(arguments.model);
  const Tensors inputs =
      generate_inputs(original, sizes_of(arguments), arguments.seed, data_of(arguments, original));
  Graph optimized = original;
  optimize(optimized, arguments);

  const ExecutorOptions options{arguments.seed, true};
  std::array<Contestant, 2> contestants = {{{"unoptimized", Executor(original, device, options)},
                                            {"optimized", Executor(optimized, device, options)}}};
  for (Contestant& contestant : contestants) contestant.executor.set_inputs(inputs);
  // They take turns, so that a change in the machine's speed affects both alike.
  const double peak_before = device->measure_peak_flops();
  for (int round = -arguments.warmup; round < arguments.repeat; ++round) {
    for (Contestant& contestant : contestants) {
      const double time = contestant.time_step();
      if (round >= 0) contestant.milliseconds.push_back(time);
    }
  }
  const double peak = std::max(peak_before, device->measure_peak_flops());

  console["device"] = device->name();
  for (const auto& [name, tensor] : inputs) console.say("{}: {}", name, Type::of(tensor));
  console.say("{:<12}{:>11}{:>11}{:>11}{:>9}{:>9}{:>9}{:>9}", "", "median ms", "min ms", "max ms",
              "GFLOP/s", "of peak", "MiB", "kernels");
  const double before = report(console, contestants[0], peak);
  const double after = report(console, contestants[1], peak);
  console["speedup"] = before / after;
  console.say("speed-up: {:.2f}x on {}", before / after, device->name());
  if (peak > 0) {
    console["peak_gflops"] = peak / 1e9;
    console.say("measured multiply-add peak: {:.1f} GFLOP/s", peak / 1e9);
  }
  return console.finish();
}

}  // namespace solder::cli
