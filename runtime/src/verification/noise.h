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
  /// Takes one more run, up to the step last measured, into `noise`. That run is not kept.
  void refine(Noise& noise, const Tensors& expected);

 private:
  Executor start_run();
  void record(Noise& noise, Executor& run, const Tensors& expected) const;

  const Graph& graph_;
  const Tensors& inputs_;
  ExecutorOptions options_;
  uint64_t seed_ = 0;
  bool overflows_ = false;  // In float16, where one fused op need not.
  std::vector<Executor> runs_;
  int steps_ = 0;
};

}  // namespace solder
