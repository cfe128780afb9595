#include "solder/runtime/optimize.h"

#include <algorithm>

#include "inputs.h"
#include "pipeline.h"
#include "verification/blame.h"

namespace solder {

OptimizeReport optimize(Graph& graph, const OptimizeOptions& options) {
  check_inputs(graph, options.inputs);
  // The copy keeps every weight alive, even one that a pass replaces.
  const std::optional<Graph> original = options.device ? std::optional(graph) : std::nullopt;
  OptimizeReport report{.verdict = {.reason = "verification is off"}};
  const OptimizeListener& listener = options.listener;
  size_t steps = 0;
  Pipeline pipeline(graph, options, [&](const Pipeline::Step& step) {
    ++steps;
    if (step.change && listener.rewritten)
      listener.rewritten(step.pass, step.change->rule, Region::of(graph, *step.change));
    if (!step.change && listener.after_pass) listener.after_pass(step.pass, graph);
  });
  const auto check = [&] {
    if (!original || report.verdict.kind == Verdict::Kind::differ) return;
    report.verdict = verify_for(options, *original, graph, {options.inputs});
    if (report.verdict.kind == Verdict::Kind::differ)
      report.culprit = bisect(*original, options, report.verdict, steps);
  };

  report.passes = pipeline.fuse();
  if (!options.conversions.empty()) {
    check();  // A narrow type's tolerance would hide a wrong fusion.
    std::ranges::move(pipeline.convert(), std::back_inserter(report.passes));
  }
  for (const Node* node : graph.nodes()) {
    if (node->def() && node->op().starts_with("Fused")) ++report.fused[node->op()];
  }
  pipeline.retarget();
  check();
  if (original && report.verdict.kind == Verdict::Kind::unverified)
    verify_regions(*original, options, report);
  return report;
}

}  // namespace solder
