// Holding an engine to plain sums on the host, at a few places of a call's result.
#pragma once

#include "convolution/cudnn.h"
#include "gpu.h"

namespace solder::cuda {

/// A call's operands in memory of their own, with made-up values.
class TrialOperands {
 public:
  TrialOperands(const Gpu& gpu, ConvolutionCall call, size_t workspace_bytes);

  const ConvolutionOperands& get() const { return operands_; }
  /// Whether the engine gives the right values, and its ReLU keeps NaN.
  bool bear_out(const Engine& engine);

 private:
  enum Operand : uint8_t { kBias = 3, kResidual, kWorkspace };

  size_t bytes_of(size_t operand) const;
  void fill(size_t operand) const;
  double value_at(size_t operand, int64_t offset) const;
  /// With the square root of the sum of its terms' squares.
  std::pair<double, double> expected_at(int64_t offset) const;
  std::vector<double> results_of(const Engine& engine, const Ints& offsets) const;

  const Gpu& gpu_;
  ConvolutionCall call_;
  std::vector<Memory> memory_;  // By party, and then by `Operand`.
  ConvolutionOperands operands_;
  Tensor pattern_;  // Each operand repeats it, from a place of its own.
};

}  // namespace solder::cuda
