#pragma once

#include "solder/runtime/executor.h"

namespace solder {

/// A runner's own limit or gap, which says nothing against the model.
class BeyondReach : public Error {
 public:
  using Error::Error;
};

/// One model in one runtime.
class Runner {
 public:
  virtual ~Runner() = default;
  /// Step 0 starts from `inputs`, and each later one from the state that the last one left. Throws
  /// `Error` if the model fails.
  virtual Tensors step(int step, const Tensors& inputs) = 0;
  /// Does ahead of time what it can of step 0, which follows with the same inputs or not at all.
  virtual void prepare(const Tensors& /*inputs*/) {}
  /// In the products of the last step, if it counts them.
  virtual double flops() const { return 0; }
};

/// Whether the device may join nodes. It may not for a graph that is a witness.
enum class Fusing : uint8_t { none, as_usual };

/// Solder's executor, with the limits of verifying. Each step 0 draws the same dropout masks.
std::unique_ptr<Runner> own_runner(const Graph& graph, std::shared_ptr<Device> device,
                                   uint64_t seed, Fusing fusing = Fusing::none);

/// Whether a node of the main graph may draw a dropout mask.
bool has_live_dropout(const Graph& graph);

struct Failure {
  std::string reason;
  bool is_beyond_reach = false;
};

/// Runs `action`, and returns why the model made it fail, if it did.
template <class Action>
std::optional<Failure> failure_of(Action action) {
  try {
    action();
    return std::nullopt;
  } catch (const DeviceFailure&) {
    throw;
  } catch (const BeyondReach& error) {
    return Failure{error.what(), true};
  } catch (const Error& error) {
    return Failure{error.what()};
  }
}

}  // namespace solder
