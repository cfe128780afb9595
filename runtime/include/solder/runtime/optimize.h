#pragma once

#include "solder/ir/region.h"
#include "solder/passes/pass.h"
#include "solder/passes/targets.h"
#include "solder/runtime/verify.h"

namespace solder {

/// Hears of `optimize`'s work as it happens. Either may be empty.
struct OptimizeListener {
  std::function<void(const std::string& pass, std::string_view rule, const Region&)> rewritten;
  std::function<void(const std::string& pass, const Graph&)> after_pass;
};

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
  Tensors inputs;  ///< To verify on. The others are generated.

  OptimizeListener listener;
};

/// The first step of `optimize` after which the results differ.
struct Culprit {
  std::string pass;
  std::string rule;  ///< Empty if the pass changed the graph without announcing it.
  /// Those that were replaced. With no rule, the first whose result changed, if that is known.
  std::vector<std::string> nodes;
  Difference difference;
  /// A part of the model on which the same options fail. Its inputs default to the values at fault.
  std::optional<Graph> reproducer;
};

struct OptimizeReport {
  std::vector<PassReport> passes;
  /// How many of each fused op, before the target respelled them.
  std::map<std::string, size_t> fused;
  Verdict verdict;
  std::optional<Culprit> culprit;  ///< If the results differ.
  /// If the model as a whole is unverified: its rewrites, and how many agree when run on their own.
  size_t regions = 0, regions_verified = 0;
};

/// What `solder optimize` does. If the verdict is that the results differ, do not use the graph.
OptimizeReport optimize(Graph& graph, const OptimizeOptions& options = {});

}  // namespace solder
