#include "solder/runtime/optimize.h"

#include <algorithm>

namespace solder {

OptimizeReport optimize(Graph& graph, const OptimizeOptions& options) {
  // The copy keeps every weight alive, even one that a pass replaces.
  const std::optional<Graph> original = options.device ? std::optional(graph) : std::nullopt;
  OptimizeReport report{.verdict = {.reason = "verification is off"}};
  const auto apply = [&](const std::vector<Pass>& passes) {
    PassManager manager(passes);
    for (const std::string& name : options.skipped) {
      const auto is_in = [&](const std::vector<Pass>& list) {
        return std::ranges::count(list, name, &Pass::name) > 0;
      };
      // One's own pass may be in no registry, and so be unknown to the other manager.
      if (is_in(passes) || !is_in(options.passes) || std::ranges::count(pass_names(), name) > 0)
        manager.skip(name);
    }
    std::ranges::move(manager.apply(graph), std::back_inserter(report.passes));
  };
  const auto check = [&](std::optional<double> rtol, std::optional<double> atol) {
    if (!original || report.verdict.kind == Verdict::Kind::differ) return;
    report.verdict =
        verify(*original, graph, options.device,
               {.seed = options.seed, .tolerance = Tolerance::of(*original, graph, rtol, atol)});
  };

  apply(options.passes);
  if (!options.conversions.empty()) {
    check({}, {});  // A narrow type's tolerance would hide a wrong fusion.
    apply(options.conversions);
  }
  for (const Node* node : graph.nodes()) {
    if (node->def() && node->op().starts_with("Fused")) ++report.fused[node->op()];
  }
  retarget(graph, options.target, options.opset);
  check(options.rtol, options.atol);
  return report;
}

}  // namespace solder
