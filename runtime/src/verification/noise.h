#pragma once

#include "verification/compare.h"

namespace solder {

/// Measures a graph's rounding noise: it runs it a few times with each input and each result moved
/// by a unit or two in the last place, and sees how far the outputs move.
class NoiseMeter {
 public:
  NoiseMeter(const Graph& graph, const Tensors& inputs, const ExecutorOptions& options);
  NoiseMeter(const NoiseMeter&) = delete;
  NoiseMeter& operator=(const NoiseMeter&) = delete;

  /// In step `step`, counted from 0, whose true outputs are `expected`. Steps come in order.
  Noise measure(int step, const Tensors& expected);

 private:
  bool overflows_ = false;  // In float16, where one fused op need not.
  std::vector<Executor> runs_;
  int steps_ = 0;
};

}  // namespace solder
