#pragma once

#include "solder/kernels/device.h"
#include "solder/passes/pass.h"
#include "solder/runtime/data.h"
#include "solder/runtime/recomputing.h"

namespace solder {

struct PlanOptions {
  InputSizes sizes;  ///< Dynamic axes that neither this nor `inputs` sets get small sizes.
  Tensors inputs;    ///< Only their sizes count, unless a value decides the plan.
  std::vector<std::string> skipped;  ///< Of the device's passes.
  Recomputing recomputing;
  /// How many processes run the graph, which must then be data-parallel. The sizes are one's own.
  int ranks = 1;
  bool shards_optimizer = false;
};

struct PlannedLaunch {
  Launch launch;
  std::string op;                  ///< Of the lowered graph.
  std::vector<std::string> nodes;  ///< Those of the given graph that it stands for, by `label_of`.
  int stream = 0;
  double seconds = 0;     ///< An estimate.
  double start = 0;       ///< The same, of the seconds into the step.
  size_t live_bytes = 0;  ///< In the arena, while it runs.
};

/// One step of a graph, as an `Executor` would take it.
struct StepPlan {
  /// Those of the inputs that have no default.
  std::vector<std::pair<std::string, Type>> inputs;
  std::vector<PlannedLaunch> launches;

  size_t weight_bytes = 0;  ///< Constants, parameters, and other inputs that have a default.
  size_t state_bytes = 0;   ///< The optimizer's, and all other state that is no parameter.
  size_t input_bytes = 0, arena_bytes = 0, workspace_bytes = 0;

  Graph lowered;  ///< After the device's passes. A dynamic axis is a symbol where it can be.

  size_t peak_bytes() const {
    return weight_bytes + state_bytes + input_bytes + arena_bytes + workspace_bytes;
  }
  double estimated_seconds() const;
  /// What its collectives take, and how much of that passes while other launches run.
  double collective_seconds() const;
  double overlapped_seconds() const;
};

/// The lowered graph, and the source of each kernel that is generated for it.
std::string to_string(const StepPlan& plan);

/// Runs every stage that needs no device memory, and allocates none. For a GPU that is not there,
/// make `device` with `DeviceOptions::gpu`.
StepPlan plan_step(const Graph& graph, Device& device, const PlanOptions& options = {});

/// What the device's passes start from, and those passes, which need `device` to outlive them.
struct LoweringTask {
  Graph graph;
  std::vector<Pass> passes;
};
LoweringTask lowering_of(const Graph& graph, Device& device, const PlanOptions& options = {});

}  // namespace solder
