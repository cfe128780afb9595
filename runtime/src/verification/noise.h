#pragma once

#include "verification/compare.h"

namespace solder {

/// Measures a graph's rounding noise: it runs it a few times with each input and each result moved
/// by a unit or two in the last place, and sees how far the outputs move.
class NoiseMeter {
 public:
  NoiseMeter(const Graph& graph, const Tensors& inputs, const ExecutorOptions& options);

  /// In step `step`, counted from 0, whose true outputs are `expected`. Steps come in order.
  Noise measure(int step, const Tensors& expected);

 private:
  std::vector<Executor> runs_;
  int steps_ = 0;
};

}  // namespace solder
