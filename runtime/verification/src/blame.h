// Finding the rewrite that is wrong.
#pragma once

#include "appraisal.h"
#include "pipeline.h"

namespace solder {

/// The results differ, as `verdict` says, after `steps` steps of the pipeline.
Culprit bisect(const Appraisal& appraisal, const Verdict& verdict, size_t steps);

/// Runs the passes, and compares and bisects as `optimize` does, for a result that no file can
/// hold.
OptimizeReport verify_in_memory(Graph graph, const OptimizeOptions& options);

/// Runs the two sides of a rewrite on inputs that it makes up.
Verdict verify_region(const Region& region, const OptimizeOptions& options);
/// Runs the two sides of each rewrite on their own. If any differ, so does the report's verdict.
void verify_regions(const Graph& original, const OptimizeOptions& options, OptimizeReport& report);

/// Names the step.
Culprit culprit_at(const Pipeline::Step& step);

/// `part` with `values` as its inputs' defaults, as it comes back from a file, if `options` then
/// make its results differ.
std::optional<Graph> as_reproducer(const Graph& part, const Tensors& values,
                                   const OptimizeOptions& options);

}  // namespace solder
