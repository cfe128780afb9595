#pragma once

#include "solder/passes/pass.h"
#include "solder/passes/targets.h"
#include "solder/runtime/verify.h"

namespace solder {

struct OptimizeOptions {
  std::vector<Pass> passes = default_passes();
  std::vector<Pass> conversions;  ///< From `precision_passes`.
  std::vector<std::string> skipped;
  Target target = Target::solder;
  int opset = 0;

  /// Where to verify. With null, the result is unverified.
  std::shared_ptr<Device> device = make_device("cpu");
  uint64_t seed = 0;
  std::optional<double> rtol, atol;
};

struct OptimizeReport {
  std::vector<PassReport> passes;
  /// How many of each fused op, before the target respelled them.
  std::map<std::string, size_t> fused;
  Verdict verdict;
};

/// What `solder optimize` does. If the verdict is that the results differ, do not use the graph.
OptimizeReport optimize(Graph& graph, const OptimizeOptions& options = {});

}  // namespace solder
