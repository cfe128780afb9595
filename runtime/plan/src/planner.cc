#include "planner.h"

#include <algorithm>

#include "solder/passes/sequences.h"

namespace solder {

Planner::Result Planner::plan(const Arguments& arguments, Shard shard) {
  if (std::optional<Result> result = plan_with_symbols(arguments, shard)) return *std::move(result);
  const std::shared_ptr<const Lowering> exact = lower(arguments, arguments);
  return {exact, std::make_unique<Schedule>(*exact, arguments, target_, shard)};
}

std::shared_ptr<const Lowering> Planner::lower(Arguments assumed,
                                               const Arguments& arguments) const {
  const auto lowering = std::make_shared<Lowering>(source_, std::move(assumed), target_);
  lowering->run_passes(arguments, target_);
  return lowering;
}

// Whatever goes wrong here either goes right with the exact sizes, or is reported from there.
std::optional<Planner::Result> Planner::plan_with_symbols(const Arguments& arguments, Shard shard) {
  constexpr size_t kMostKept = 4;
  const Arguments assumed = assumptions_for(source_, arguments);
  if (assumed == arguments) return std::nullopt;
  try {
    if (const auto found = std::ranges::find(kept_, assumed, &Kept::assumed);
        found != kept_.end()) {
      kept_.splice(kept_.begin(), kept_, found);
    } else {
      if (kept_.size() == kMostKept) kept_.pop_back();
      kept_.push_front({assumed});
      kept_.front().lowering = lower(assumed, arguments);
    }
    const std::shared_ptr<const Lowering> lowering = kept_.front().lowering;
    if (!lowering) return std::nullopt;
    return Result{lowering, std::make_unique<Schedule>(*lowering, arguments, target_, shard)};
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
