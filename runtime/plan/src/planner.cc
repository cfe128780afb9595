#include "planner.h"

#include <algorithm>

#include "recompute.h"
#include "solder/passes/sequences.h"

namespace solder {

Planner::Result Planner::plan(const Arguments& arguments, Shard shard) {
  const Recomputing& how = target_.recomputing;
  target_.saves_memory = how.always;
  Result result = plan_as_it_comes(arguments, shard);
  if (!how.always) {
    if (how.memory_limit == 0 ||
        peak_bytes_of(*result.schedule, target_.device) <= how.memory_limit)
      return result;
    target_.saves_memory = true;
    if (target_.device.traits().regions == Regions::generated)
      result = plan_as_it_comes(arguments, shard);
  }
  recompute(*result.schedule, how, target_.device);
  return result;
}

Planner::Result Planner::plan_as_it_comes(const Arguments& arguments, Shard shard) {
  if (std::optional<Result> result = plan_with_symbols(arguments, shard)) return *std::move(result);
  const std::shared_ptr<const Lowering> exact = lower(arguments, arguments);
  return {exact, std::make_unique<TaskSchedule>(*exact, arguments, target_, shard)};
}

std::shared_ptr<const Lowering> Planner::lower(Arguments assumed,
                                               const Arguments& arguments) const {
  const auto lowering = std::make_shared<Lowering>(source_, std::move(assumed), target_);
  lowering->run_passes(arguments, target_);
  return lowering;
}

// Whatever goes wrong here either goes right with the exact sizes, or is reported from there.
std::optional<Planner::Result> Planner::plan_with_symbols(const Arguments& arguments, Shard shard) {
  const size_t most_kept = target_.recomputing.memory_limit > 0 ? 8 : 4;
  const Arguments assumed = assumptions_for(source_, arguments);
  if (assumed == arguments) return std::nullopt;
  try {
    const auto found = std::ranges::find_if(kept_, [&](const Kept& kept) {
      return kept.saves_memory == target_.saves_memory && kept.assumed == assumed;
    });
    if (found != kept_.end()) {
      kept_.splice(kept_.begin(), kept_, found);
    } else {
      if (kept_.size() == most_kept) kept_.pop_back();
      kept_.push_front({assumed, target_.saves_memory});
      kept_.front().lowering = lower(assumed, arguments);
    }
    const std::shared_ptr<const Lowering> lowering = kept_.front().lowering;
    if (!lowering) return std::nullopt;
    return Result{lowering, std::make_unique<TaskSchedule>(*lowering, arguments, target_, shard)};
  } catch (const DeviceFailure&) {
    throw;
  } catch (const Error&) {
    return std::nullopt;
  } catch (const ValueNeeded&) {
    return std::nullopt;
  } catch (const AssumptionBroken&) {
    return std::nullopt;
  }
}

}  // namespace solder
