// The third stage of a plan: an order of tasks, for one set of sizes.
#pragma once

#include <memory>

#include "lowering.h"
#include "solder/passes/folding.h"

namespace solder {

/// Where a value's first element is: in the memory of `storage`, which is no view.
struct Location {
  const Value* storage = nullptr;
  int64_t offset = 0;  ///< In bytes.
};

struct Task {
  struct Access {
    Location location;
    KernelContext::Binding* binding;
  };

  std::string op;
  NodeOrigin origin;
  std::unique_ptr<KernelContext> context;
  Kernel kernel;
  int stream = 0;  ///< The tasks of one stream run in order. Only the first is in use.
  std::vector<Access> reads, writes;
  bool is_fallback = false;
  bool is_only_for_cold_starts = false;  ///< All that it does is for `Schedule::ahead`.
};

/// A state, and where its next value is.
struct Carry {
  const Value* state;
  Location next;
};

/// Thrown if a lowering with symbols has a node that lacks a kernel for the sizes at hand.
struct AssumptionBroken {};

class Schedule {
 public:
  Schedule(const Lowering& lowering, const Arguments& arguments, const PlanTarget& target,
           Shard shard);

  /// For each input of the source.
  Values inputs;
  /// For each output of the source. Each is dense, and shares no bytes with an input.
  std::vector<std::pair<const Value*, Location>> outputs;
  /// The `RandomState` before and after a step.
  const Value* random = nullptr;
  const Value* next_random = nullptr;
  /// Results that a step leaves for the next, which then need not compute them.
  std::vector<Carry> ahead;
  std::vector<Task> tasks;

 private:
  class Scheduler;

  Specialization sized_;
  Views views_;
};

size_t bytes_of(const Value* value);

}  // namespace solder
