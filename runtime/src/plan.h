#pragma once

#include <unordered_map>

#include "lowering.h"
#include "pool.h"
#include "solder/runtime/executor.h"

namespace solder {

/// A lowered graph with an address for every buffer, recorded as one step.
class Plan {
 public:
  /// Memory that outlasts the plan.
  struct Port {
    void* address = nullptr;
    std::optional<size_t> next;  ///< The output that replaces it after each step.
  };

  /// `ports` has one entry for each input. `random` holds the `RandomState`.
  Plan(const Graph& graph, const std::vector<Lowered::Argument>& arguments,
       const std::vector<Port>& ports, void* random, Device& device, Pool& pool,
       const Lowered::Settings& settings, std::function<void()> before_update);

  /// For inputs that are not carried state. A null address leaves that input where it is.
  void move_inputs(const std::vector<void*>& addresses);

  void run() const { step_(); }
  std::vector<KernelTime> run_timed();
  const Type& output_type(size_t output) const { return lowered_.outputs()[output]->type(); }
  void download(size_t output, void* host) const;
  const PlanSummary& summary() const { return summary_; }

 private:
  using Carry = std::pair<const Value*, const Value*>;  // A state, and its next value.

  void drop_unneeded_steps(std::vector<Carry>& carries);
  void update_in_place(std::vector<Carry>& carries);
  const Value* dying_input(size_t step, const KernelContext::Binding& binding);
  void assign_addresses(Pool& pool);
  void* address_of(const Value* value);
  void record(const std::vector<Carry>& copies);

  Device& device_;
  Lowered lowered_;
  std::function<void()> before_update_;
  size_t first_update_ = SIZE_MAX;  // The first step that overwrites carried state.
  std::unordered_map<const Value*, size_t> last_read_;  // By storage.
  std::unordered_map<const Value*, void*> addresses_;   // By storage.
  std::vector<Memory> memory_;
  PlanSummary summary_;
  std::vector<Kernel> kernels_;  // Those of the steps, and then the copies of state.
  Kernel step_;
};

}  // namespace solder
