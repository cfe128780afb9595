// Holding a device's passes to the graph that they were given.
#include "blame.h"

namespace solder {

OptimizeReport verify_lowering(const Graph& graph, Device& device, const PlanOptions& plan,
                               uint64_t seed) {
  Tensors inputs = generate_inputs(graph, plan.sizes, seed, plan.inputs);
  LoweringTask task = lowering_of(graph, device, {.inputs = inputs, .skipped = plan.skipped});
  return verify_in_memory(task.graph, {.passes = std::move(task.passes),
                                       .skipped = plan.skipped,
                                       .device = make_device("reference"),
                                       .seed = seed,
                                       .inputs = std::move(inputs)});
}

OptimizeReport verify_in_memory(Graph graph, const OptimizeOptions& options) {
  Appraisal appraisal(graph, options);
  appraisal.write_no_files();
  size_t steps = 0;
  OptimizeReport report{Pipeline(graph, options, [&](const Pipeline::Step&) { ++steps; }).fuse()};
  report.verdict = appraisal.in_memory(graph, {options.inputs});
  report.is_rejected = report.verdict.kind == Verdict::Kind::differ;
  if (report.is_rejected) report.culprit = bisect(appraisal, report.verdict, steps);
  return report;
}

}  // namespace solder
