// The last two stages of a plan: binding each buffer to an address, and recording the step.
#pragma once

#include "buffers.h"
#include "solder/runtime/executor.h"
#include "solder/runtime/plan.h"

namespace solder {

class BoundStep {
 public:
  /// Where the addresses come from. On paper they are made up.
  struct Memories {
    std::function<Memory(size_t bytes)> arena;
    std::function<Memory(const Tensor&)> constant;
    std::vector<void*> inputs;
    void* random = nullptr;  ///< Holds the `RandomState`.
  };

  /// A warm step follows one of the same plan, which has left it the values of its `Ahead` nodes.
  enum class Start : uint8_t { cold, warm };

  /// `link` may be null, and so must be on paper.
  BoundStep(std::unique_ptr<TaskSchedule> schedule, const Memories& memories, Device& device,
            Link* link = nullptr, const std::function<void()>& before_update = {});

  /// Records the step, unless it is recorded with these addresses. A null one leaves that input
  /// where it is.
  void record(const std::vector<void*>& inputs);

  void run(Start start) const;
  std::vector<KernelTime> run_timed(Start start) const;
  /// Of a warm step.
  std::vector<PlannedLaunch> launches() const;

  const Type& output_type(size_t output) const { return schedule_->outputs[output].first->type(); }
  /// It keeps the memory that it lies in alive.
  Tensor output_in_place(size_t output) const;
  void download(size_t output, void* host) const;
  const PlanSummary& summary() const { return summary_; }
  size_t constant_bytes() const { return constant_bytes_; }

 private:
  void bind(const Memories& memories);
  void bind_task(size_t i) const;
  void* address_of(Location location) const;
  void gather_kernels(const std::function<void()>& before_update);
  /// The places in `kernels_` of those that such a step runs.
  std::vector<size_t> places_for(Start start) const;
  std::vector<Kernel> kernels_for(Start start) const;
  /// Of `kernels_[i]`.
  std::vector<PlannedLaunch> launches_of(size_t i) const;

  Device& device_;
  Link* link_;         // It records and runs a step that has exchanges. Null for any other.
  uint64_t name_ = 0;  // New whenever an address changes.
  std::unique_ptr<TaskSchedule> schedule_;
  Buffers buffers_;
  std::unordered_map<const Value*, void*> addresses_;  // By storage.
  std::byte* arena_ = nullptr;
  std::shared_ptr<std::vector<Memory>> memory_ = std::make_shared<std::vector<Memory>>();
  PlanSummary summary_;
  size_t constant_bytes_ = 0;
  std::vector<Kernel> kernels_;  // Those of the tasks, and then the copies of state.
  Kernel recorded_;
  Kernel warm_;  // Empty if it would be the same.
};

}  // namespace solder
