// solder bench --profile, --trace.
#include <algorithm>

#include "common.h"

namespace solder::cli {

double median_of(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

void report_profile(Console& console, Executor& executor, int repeat) {
  std::vector<std::vector<KernelTime>> steps(repeat);
  std::ranges::generate(steps, [&] { return executor.profile_step(); });
  struct Total {
    std::string op;
    bool is_fallback = false;
    size_t calls = 0;
    double seconds = 0, estimated_seconds = 0, flops = 0, bytes = 0;
  };
  std::vector<Total> totals;
  double seconds = 0;
  for (size_t i = 0; i < steps[0].size(); ++i) {
    const KernelTime& kernel = steps[0][i];
    std::vector<double> samples;
    for (const std::vector<KernelTime>& step : steps) samples.push_back(step[i].seconds);
    const auto known = std::ranges::find_if(totals, [&](const Total& t) {
      return t.op == kernel.op && t.is_fallback == kernel.is_fallback;
    });
    Total& total =
        known != totals.end() ? *known : totals.emplace_back(kernel.op, kernel.is_fallback);
    ++total.calls;
    total.seconds += median_of(samples);
    total.estimated_seconds += kernel.estimated_seconds;
    total.flops += kernel.flops;
    total.bytes += static_cast<double>(kernel.bytes);
    seconds += median_of(samples);
  }
  std::ranges::stable_sort(totals, std::greater(), &Total::seconds);
  console["profile"] = Json::array();
  console.say("{:<30}{:>6}{:>11}{:>14}{:>8}{:>16}", "op", "calls", "ms", "estimated ms", "share",
              "rate");
  for (const Total& t : totals) {
    const double gflops = t.flops / t.seconds / 1e9;
    const double gbytes = t.bytes / t.seconds / 1e9;
    console["profile"].push_back({{"op", t.op},
                                  {"reference", t.is_fallback},
                                  {"calls", t.calls},
                                  {"ms", 1e3 * t.seconds},
                                  {"estimated_ms", 1e3 * t.estimated_seconds},
                                  {"share", t.seconds / seconds},
                                  {"gflops", gflops},
                                  {"gbytes_per_s", gbytes}});
    console.say("{:<30}{:>6}{:>11.3f}{:>14.3f}{:>7.1f}%{:>8.1f} {}{}", t.op, t.calls,
                1e3 * t.seconds, 1e3 * t.estimated_seconds, 100 * t.seconds / seconds,
                t.flops > 0 ? gflops : gbytes, t.flops > 0 ? "GFLOP/s" : "GB/s",
                t.is_fallback ? "  on a reference kernel" : "");
  }
}

Json trace_events(Executor& executor, const char* name, int lane) {
  Json events = Json::array();
  events.push_back({{"ph", "M"},
                    {"name", "thread_name"},
                    {"pid", 0},
                    {"tid", lane},
                    {"args", {{"name", name}}}});
  for (const KernelTime& kernel : executor.profile_step()) {
    events.push_back(
        {{"ph", "X"},
         {"name", kernel.op},
         {"pid", 0},
         {"tid", lane},
         {"ts", 1e6 * kernel.start},
         {"dur", 1e6 * kernel.seconds},
         {"args", {{"node", kernel.node}, {"estimated_us", 1e6 * kernel.estimated_seconds}}}});
  }
  return events;
}

}  // namespace solder::cli
