#include "solder/runtime/optimize.h"

#include <algorithm>

#include "blame.h"
#include "inputs.h"
#include "pipeline.h"
#include "roles.h"
#include "solder/ir/file.h"

namespace solder {
namespace {

bool differs(const OptimizeReport& report) { return report.verdict.kind == Verdict::Kind::differ; }

/// Only ONNX Runtime could run the model, and its results agree only within their noise.
bool is_loose(const Verdict& verdict) {
  return verdict.kind == Verdict::Kind::agree && verdict.judge == Judge::onnxruntime &&
         verdict.difference.noise > 0;
}

}  // namespace

OptimizeReport optimize(Graph& graph, const OptimizeOptions& options) {
  check_inputs(graph, options.inputs);
  refuse_misleading_model_name(options.output);
  // Its copy keeps every weight alive, even one that a pass replaces.
  std::optional<Appraisal> appraisal;
  if (options.device)
    appraisal.emplace(graph, options, options.source ? options.source : file_of(graph));
  OptimizeReport report{.verdict = {.reason = "verification is off"}};
  const OptimizeListener& listener = options.listener;
  size_t steps = 0;
  Pipeline pipeline(graph, options, [&](const Pipeline::Step& step) {
    ++steps;
    if (step.change && listener.rewritten)
      listener.rewritten(step.pass, step.change->rule, Region::of(graph, *step.change));
    if (!step.change && listener.after_pass) listener.after_pass(step.pass, graph);
  });
  const auto check = [&](const std::optional<ModelFile>& file) {
    if (!appraisal || differs(report)) return;
    const VerifyOptions how{options.inputs};
    report.verdict = file ? appraisal->of_file(*file, how) : appraisal->as_saved(graph, how);
    if (differs(report)) report.culprit = bisect(*appraisal, report.verdict, steps);
  };

  report.passes = pipeline.fuse();
  if (!options.conversions.empty()) {
    check(std::nullopt);  // A narrow type's tolerance would hide a wrong fusion.
    std::ranges::move(pipeline.convert(), std::back_inserter(report.passes));
  }
  for (const Node* node : all_nodes(graph)) {
    if (node->def() && node->op().starts_with("Fused")) ++report.fused[node->op()];
  }
  pipeline.retarget();
  std::optional<PendingModel> saved;
  if (!options.output.empty()) saved.emplace(graph, options.output);
  check(saved && appraisal ? std::optional(saved->file()) : std::nullopt);

  if (appraisal) {
    const Graph& original = appraisal->original();
    const bool is_unverified = report.verdict.kind == Verdict::Kind::unverified;
    if (is_unverified && gains_a_narrow_type(original, graph)) {
      report.is_rejected = true;
      graph = original;
    } else if (is_unverified || is_loose(report.verdict)) {
      verify_regions(original, options, report);
    }
    report.is_rejected |= differs(report);
  }
  if (saved && !report.is_rejected) saved->commit();
  return report;
}

}  // namespace solder
