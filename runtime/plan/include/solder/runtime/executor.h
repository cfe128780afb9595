#pragma once

#include <memory>
#include <string_view>

#include "solder/ir/graph.h"
#include "solder/ir/limits.h"
#include "solder/passes/lowering.h"
#include "solder/runtime/collective.h"
#include "solder/runtime/recomputing.h"

namespace solder {

/// "cpu", "cuda" or "reference". Throws, saying why, if it cannot be used.
std::shared_ptr<Device> make_device(std::string_view name, const DeviceOptions& options = {});

struct ExecutorOptions {
  uint64_t seed = 0;  ///< Of every dropout mask.
  /// After each step, each state takes its next value: the graph trains. In a graph with no table
  /// of state, each output `W.next` becomes the input `W`.
  bool carry_state = false;
  /// For inputs and arenas, but not weights: memory taken at the start, and a limit, where 0 is
  /// none.
  size_t initial_pool_bytes = 0;
  size_t memory_limit_bytes = 0;
  /// Of all loops in a step. A call of a function, and a branch, count as one each.
  int64_t most_trips = limits::kTrips;
  uint64_t first_step = 0;  ///< For dropout masks: how many steps count as taken already.
  /// Runs `AllReduce` nodes. All its processes make their executors together, and take each step
  /// together. With null, this process is the only one.
  std::shared_ptr<Collective> collective;
  /// On a device that computes in the host's memory, each step calls it before it changes any
  /// carried state. May be empty.
  std::function<void()> before_update;
  /// Passes of the device to leave out. Other names mean nothing here. See `unfused`.
  std::vector<std::string> skipped;
  Recomputing recomputing;
};

struct PlanSummary {
  size_t kernels = 0;
  size_t arena_bytes = 0;  ///< For everything that a step computes.
  size_t peak_bytes = 0;   ///< The arena, the inputs and the constants.
  double flops = 0;        ///< In a step's matrix products.
};

/// One kernel's part in a step.
struct KernelTime {
  std::string op;
  std::string node;  ///< Of the user's graph.
  double start = 0;  ///< Seconds into the step.
  double seconds = 0;
  double flops = 0;
  size_t bytes = 0;              ///< That it reads and writes.
  double estimated_seconds = 0;  ///< What `plan_step` would say.
  bool is_fallback = false;      ///< The device has no kernel for it, so the reference's ran.
};

/// Runs a graph on a device. It plans once for a set of input shapes, and keeps its last few plans.
/// A step then allocates nothing, except inside oneDNN. Each step draws new dropout masks. One
/// thread at a time may use it.
///
/// What follows a size or a branch that the data decides is planned during the step.
class Executor {
 public:
  Executor(Graph graph, std::shared_ptr<Device> device, const ExecutorOptions& options = {});
  Executor(Executor&&) noexcept;
  Executor& operator=(Executor&&) noexcept;
  ~Executor();

  /// One for another graph, on the same device and within the same memory limit.
  Executor beside(Graph graph, const ExecutorOptions& options) const;

  /// An input that is left out takes its default, or keeps its value if it is carried state.
  /// Throws if an input does not fit, or the device cannot run a node.
  ///
  /// The elements of a `lent` tensor are in the device's memory, on a boundary that suits it. Steps
  /// read them in place, until this is called again. They write to one that is carried state.
  void set_inputs(const Tensors& inputs, const Tensors& lent = {});
  /// Replaces a carried state. `set_inputs` must come before the next step.
  void set_state(std::string_view name, const Tensor& tensor);
  /// A carried state as it is now. Its elements are the executor's, in the device's memory, and
  /// only for reading.
  Tensor state_in_place(std::string_view name) const;
  /// Before `set_inputs`: those are these rows of a batch, and get those rows' dropout masks.
  void set_shard(Shard shard);
  /// Device memory from the executor's pool.
  Memory allocate(size_t bytes);
  /// Returns when the step is done.
  void step();
  /// A step that times each kernel. On a GPU that is by events, and waits for none.
  std::vector<KernelTime> profile_step();
  /// Whether the last step's outputs are there to read.
  bool has_outputs() const;
  /// Of the last step.
  Tensor output(std::string_view name) const;
  Tensors outputs() const;
  Type output_type(std::string_view name) const;
  /// Its elements are in the device's memory, which it keeps alive. The next step overwrites them.
  Tensor output_in_place(std::string_view name) const;
  /// `host` has room for that type.
  void read_output(std::string_view name, void* host) const;
  /// All of the above in one call.
  Tensors run(const Tensors& inputs);

  /// Of the plan for the inputs that were set last.
  const PlanSummary& plan_summary() const;

 private:
  class State;
  explicit Executor(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace solder
