#pragma once

#include <list>

#include "bound_step.h"
#include "planner.h"
#include "pool.h"

namespace solder {

/// A graph that runs as one recorded step: its inputs on the device, and its last few plans.
class Segment {
 public:
  /// `link` is null unless the options have a collective.
  Segment(Graph graph, std::shared_ptr<Device> device, Pool& pool, Link* link,
          const ExecutorOptions& options);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;

  void set_inputs(const Tensors& given, const Tensors& lent);
  /// Finds or makes the plan for those, unless that takes the values of more of them.
  std::optional<InputsNeeded> prepare();
  /// From now on there is a plan for each value that these inputs take.
  void plan_by_values(const InputsNeeded& needed);
  /// `run` takes the plan through one step.
  void step(const std::function<void(const BoundStep&, BoundStep::Start)>& run);

  void set_state(std::string_view name, const Tensor& tensor);
  void set_shard(Shard shard);
  /// Idle plans give way if the pool is short.
  Memory allocate(size_t bytes);

  /// The elements of these are in the device's memory, and only for reading.
  Tensor state_in_place(std::string_view name);
  Tensor input_in_place(size_t index) const;

  const Graph& graph() const { return graph_; }
  bool has_plan() const { return plan_ != nullptr; }
  BoundStep& plan() const;
  bool has_run() const { return has_run_; }
  void forget_run() { has_run_ = false; }

 private:
  struct Input {
    Argument argument;
    Memory memory;  // Null if it is lent.
    void* address = nullptr;
    bool decides_plan = false;
    bool can_stay = false;  // It holds its default, or carried state.
  };

  struct Kept {
    std::vector<Input> inputs;
    Shard shard;
    std::unique_ptr<BoundStep> plan;
  };

  size_t index_of_state(std::string_view name) const;
  void drop_plans();
  void borrow(Input& input, Tensor& tensor);
  void upload(Input& input, const Tensor& tensor);
  void find_plan();
  void try_to_plan();
  /// All plans share one. If it is too small, they go with it.
  Memory arena_of(size_t bytes);

  Graph graph_;
  std::vector<std::optional<size_t>> next_;  // For each input that is carried, an output.
  std::shared_ptr<Device> device_;
  Pool& pool_;
  Planner planner_;
  Shard shard_;
  std::function<void()> before_update_;
  std::vector<Input> inputs_;
  std::map<std::string, size_t, std::less<>> carried_;
  Memory random_;
  std::list<Kept> kept_;  // The last used first.
  std::weak_ptr<void> arena_;
  size_t arena_bytes_ = 0;
  BoundStep* plan_ = nullptr;
  const BoundStep* last_run_ = nullptr;  // The plan that left the state as it is, if one did.
  bool has_run_ = false;
};

}  // namespace solder
