#pragma once

#include <list>

#include "schedule.h"

namespace solder {

/// Takes a graph through the stages up to the schedule. It keeps its last few lowerings, so sizes
/// that fit what one of them assumes start from there.
class Planner {
 public:
  /// `source` must outlive it.
  Planner(const Graph& source, PlanTarget target) : source_(source), target_(std::move(target)) {}

  struct Result {
    std::shared_ptr<const Lowering> lowering;
    std::unique_ptr<TaskSchedule> schedule;
  };
  /// Throws `InputsNeeded` if `arguments` lack a value.
  Result plan(const Arguments& arguments, Shard shard = {});

  const PlanTarget& target() const { return target_; }

 private:
  struct Kept {
    Arguments assumed;
    bool saves_memory;
    std::shared_ptr<const Lowering> lowering;  ///< Null if it takes exact sizes.
  };

  std::shared_ptr<const Lowering> lower(Arguments assumed, const Arguments& arguments) const;
  Result plan_as_it_comes(const Arguments& arguments, Shard shard);
  std::optional<Result> plan_with_symbols(const Arguments& arguments, Shard shard);

  const Graph& source_;
  PlanTarget target_;
  std::list<Kept> kept_;  // The last used first.
};

}  // namespace solder
