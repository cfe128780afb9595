// The third stage of a plan: an order of tasks, for one set of sizes.
#pragma once

#include "solder/passes/folding.h"
#include "task.h"

namespace solder {

/// A state, and where its next value is.
struct Carry {
  const Value* state;
  Location next;
};

/// Thrown if a lowering with symbols has a node that lacks a kernel for the sizes at hand.
struct AssumptionBroken {};

class TaskSchedule {
 public:
  TaskSchedule(const Lowering& lowering, const Arguments& arguments, const PlanTarget& target,
               Shard shard);

  /// For each input of the source.
  Values inputs;
  /// For each output of the source. Each is dense. It shares no bytes with an input, unless it
  /// is the next value of a state that the step leaves as it is.
  std::vector<std::pair<const Value*, Location>> outputs;
  /// The `RandomState` before and after a step.
  const Value* random = nullptr;
  const Value* next_random = nullptr;
  /// The states that a step replaces.
  std::vector<Carry> carries;
  /// Results that a step leaves for the next, which then need not compute them.
  std::vector<Carry> ahead;
  /// Only those whose results something reads.
  std::vector<Task> tasks;

  /// Those that the tasks or the outputs take, each once.
  std::vector<const Value*> constants() const;
  size_t constant_bytes() const;
  size_t input_bytes() const;
  /// Another storage of that size.
  const Value* twin_of(const Value* storage);

 private:
  class Scheduler;

  void drop_unneeded_tasks();

  Specialization sized_;
  Views views_;
};

}  // namespace solder
