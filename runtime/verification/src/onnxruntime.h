#pragma once

#include "child.h"
#include "runner.h"
#include "solder/ir/examination.h"

namespace solder {

/// A file in ONNX Runtime, with its optimizations off, in a process of its own. That starts at
/// once, and loads the model meanwhile. Throws `DeviceFailure` if ONNX Runtime itself is missing.
class OnnxRuntime final : public Runner {
 public:
  /// `graph` tells what is state. Loading, or a run with a loop, may take
  /// `patience` times as long as usual.
  OnnxRuntime(Examination file, const Graph& graph, int patience = 1);

  /// Why it cannot load the model, or has given up on it. Waits until that is known.
  const std::optional<Failure>& refusal();
  Tensors step(int step, const Tensors& inputs) override;
  void prepare(const Tensors& inputs) override;
  /// Makes its random ops draw from the start again.
  void rewind();
  const Examination& file() const { return file_; }
  /// Its name and version, once `refusal` or `step` has been called.
  const std::string& title() const { return title_; }

 private:
  void start();
  void request(const Tensors& inputs);
  Tensors await_reply();

  Examination file_;
  std::vector<std::pair<std::string, std::string>> next_of_state_;
  int64_t most_seconds_ = 0;
  std::optional<Child> child_;
  bool is_loaded_ = false, has_run_ = false, is_running_ = false;
  std::optional<Failure> refusal_;
  std::string title_;
  Tensors state_;
};

}  // namespace solder
