#pragma once

#include "solder/ir/region.h"
#include "solder/passes/pass.h"
#include "solder/passes/targets.h"
#include "solder/runtime/plan.h"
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

  /// The file whose results the graph must keep. By default the one that it was loaded from, if it
  /// is unchanged since, and otherwise the graph as it would be saved.
  std::optional<ModelFile> source;
  /// Where to save the result, once that file is verified. Nothing is written if it is rejected.
  std::filesystem::path output;
  /// Whether a reproducer may hold values that come from `inputs`.
  bool reproducer_holds_inputs = false;
};

/// The first step of `optimize` after which the results differ.
struct Culprit {
  enum class Stage : uint8_t { loader, rewrite, writer };

  std::string pass;  ///< For the writer, the one whose result it writes wrongly, if any.
  std::string rule;  ///< Empty if the pass changed the graph without announcing it.
  /// Those that were replaced. With no rule, the first whose result changed, if that is known.
  std::vector<std::string> nodes;
  Difference difference;
  /// A part of the model on which the same options fail. Its inputs default to the values at fault,
  /// unless those come from the caller's inputs.
  std::optional<Graph> reproducer;
  Stage stage = Stage::rewrite;
};
/// Such as "rule 'abs' of pass 'mine'", or "the loader".
std::string to_string(const Culprit& culprit);

struct OptimizeReport {
  std::vector<PassReport> passes;
  /// How many of each fused op, before the target respelled them.
  std::map<std::string, size_t> fused;
  Verdict verdict;
  std::optional<Culprit> culprit;  ///< If the results differ.
  /// Where the whole model's verdict is none, or rests on its noise alone: its rewrites, and how
  /// many agree when run on their own.
  size_t regions = 0, regions_verified = 0;
  /// The results differ, or the precision has changed and that cannot be verified.
  bool is_rejected = false;
};

/// What `solder optimize` does. If the results differ, do not use the graph. A change of precision
/// that cannot be verified leaves it as it was given.
OptimizeReport optimize(Graph& graph, const OptimizeOptions& options = {});

/// What `solder plan` does: it optimizes the graph, unverified, and plans a step of that. The
/// launches name the nodes that the graph had before.
StepPlan optimize_and_plan(Graph& graph, const OptimizeOptions& options, Device& device,
                           const PlanOptions& plan = {});

/// Runs the graph on the reference device before and after `device`'s passes. If the results
/// differ, the report names the rewrite.
OptimizeReport verify_lowering(const Graph& graph, Device& device, const PlanOptions& plan = {},
                               uint64_t seed = 0);

}  // namespace solder
