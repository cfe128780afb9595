#pragma once

#include "compare.h"
#include "runner.h"

namespace solder {

/// Measures a graph's rounding noise: it runs it a few times with each input and each result moved
/// by a unit or two in the last place, and sees how far the outputs move. Solder does that, unless
/// the graph quantizes or is beyond it, and ONNX Runtime may be asked instead.
class NoiseMeter {
 public:
  NoiseMeter(const Graph& graph, const Tensors& inputs, const VerifyOptions& options,
             bool may_use_onnxruntime);
  NoiseMeter(const NoiseMeter&) = delete;
  NoiseMeter& operator=(const NoiseMeter&) = delete;

  /// In step `step`, counted from 0. Steps come in order.
  Noise measure(int step);
  /// Takes one more run, up to the step last measured, into `noise`.
  void refine(Noise& noise);

 private:
  struct Run {
    std::unique_ptr<Runner> runner;
    int steps = 0;
  };

  /// Seed 0 moves nothing.
  std::unique_ptr<Runner> start(uint64_t seed);
  Tensors outputs_of(uint64_t seed, bool is_needed_again);
  void record(Noise& noise, const Tensors& outputs) const;

  const Graph& graph_;
  const Tensors& inputs_;
  const VerifyOptions& options_;
  Roles roles_;
  bool may_use_onnxruntime_, uses_onnxruntime_;
  bool overflows_ = false;  // In float16, where one fused op need not.
  std::map<uint64_t, Run> runs_;
  Tensors steady_;
  uint64_t last_seed_ = 0;
  int step_ = 0;
};

/// Whether each element of `others` is about as near to `graph`'s output of that name as the same
/// moves take that very element. Throws if Solder cannot run the graph.
bool is_within_rounding(Graph graph, const Tensors& inputs, const Tensors& others, uint64_t seed);

/// Raises `noise` to how far `runner`'s first step strays from `steady` when only its inputs move.
/// That shows a formula of the runner's own which cancels, where Solder's does not.
void add_noise_of(Runner& runner, const Tensors& inputs, const Tensors& steady, Noise& noise);

}  // namespace solder
