#pragma once

#include <optional>
#include <set>
#include <string>

#include "solder/runtime/executor.h"

// A conversion to 16 bits cannot know how large the activations get, so each run must find out.

namespace solder {

using TensorNames = std::set<std::string, std::less<>>;

/// The tensors that are 16-bit floats. Before a conversion, those are the model's own.
TensorNames half_tensors(const Graph& graph);

/// Tells whether a step overflowed in a tensor that a conversion made 16-bit. Infinities and NaN
/// that float32 would give too are no overflow.
class OverflowCheck {
 public:
  /// `own` is `half_tensors` from before the conversion. The last two are those of the executor.
  OverflowCheck(Graph converted, TensorNames own, std::shared_ptr<Device> device,
                ExecutorOptions options);

  /// For the executor to run. It lists the same outputs, and with nothing converted is the same.
  const Graph& graph() const { return graph_; }
  /// The output of that which is finite if all is well. Empty if there is nothing to check.
  const std::string& alarm() const { return alarm_; }
  /// To follow each step, with what `set_inputs` was given. Throws, naming the tensor, if the step
  /// overflowed. The executor then has no outputs.
  void after_step(Executor& executor, const Tensors& inputs, const Tensors& lent = {});

 private:
  Graph converted_;
  Graph graph_;  // That, with the alarm.
  TensorNames own_;
  std::shared_ptr<Device> device_;
  ExecutorOptions options_;  // Its `first_step` is the next step.
  std::string alarm_;
  std::optional<Executor> locator_;
  std::vector<std::string> complaints_;  // One for each count that the locator gives.
};

}  // namespace solder
