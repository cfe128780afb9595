// solder.plan.
#include "bindings.h"
#include "solder/runtime/optimize.h"

namespace solder::python {
namespace {

auto plan_of(Graph& graph, const nb::dict& given, const std::string& gpu, int ranks,
             const std::map<std::string, Ints>& sizes, const Arrays& inputs) {
  const Settings settings = settings_of(given);
  const nb::gil_scoped_release released;
  const StepPlan plan =
      optimize_and_plan(graph,
                        {.passes = settings.chosen_passes(),
                         .conversions = settings.conversions(),
                         .skipped = settings.skip,
                         .device = nullptr},
                        *settings.chosen_device({.gpu = gpu}),
                        {.sizes = {sizes.begin(), sizes.end()},
                         .inputs = views_of(inputs),
                         .skipped = settings.skipped_in_plans(),
                         .recomputing = settings.recomputing(),
                         .ranks = ranks,
                         .shards_optimizer = settings.shard_optimizer.value_or(false)});
  std::vector<
      std::tuple<std::string, Names, std::string, double, int64_t, std::optional<int64_t>, double>>
      launches;
  for (const PlannedLaunch& x : plan.launches) {
    launches.emplace_back(x.op, x.nodes, to_string(x.launch.kind), x.launch.flops, x.launch.bytes,
                          x.launch.threads > 0 ? std::optional(x.launch.threads) : std::nullopt,
                          1e3 * x.seconds);
  }
  const std::map<std::string, size_t> memory = {{"weights", plan.weight_bytes},
                                                {"state", plan.state_bytes},
                                                {"inputs", plan.input_bytes},
                                                {"arena", plan.arena_bytes},
                                                {"workspace", plan.workspace_bytes}};
  return std::tuple(launches, 1e3 * plan.estimated_seconds(), memory, to_string(plan),
                    1e3 * plan.overlapped_seconds());
}

}  // namespace

void bind_planning(nb::module_& m) { m.def("plan", plan_of); }

}  // namespace solder::python
