#pragma once

#include <cmath>

#include "machine.h"
#include "solder/kernels/convolution.h"

namespace solder::cpu {

/// A convolution with a constant weight, in one group or depthwise, with the channels last.
///
/// A thread takes a band of the result's rows. It copies what that reads with its padding, and
/// sweeps it past one block of packed weights after another, all in the L2 cache. Bias, residual
/// and bounds are applied in registers, and whatever else follows while the band is still in cache.
class DirectConvolution {
 public:
  struct Operands {
    In x, bias, residual;
    Out y;
  };
  /// Finishes so many elements of the result in place, with the memory of one part of the work.
  using Finish = std::function<void(int64_t first, int64_t count, int64_t part)>;

  /// Of a Conv or a FusedConvolution.
  static bool takes(const Node& node);
  /// `then`, which may be empty, follows the node's own activation.
  DirectConvolution(const Machine& machine, KernelContext& context, const Node& node,
                    Operands operands, Finish then = {});

  void operator()() const;

 private:
  struct Band {
    int64_t image, top, rows;
  };

  void choose_blocking();
  Memory packed(const Tensor& weight) const;
  void take_activation(const Node& node);
  /// Where the band's first window starts, in an image that has its padding.
  const float* padded_input(const Band& band, float* room) const;
  void sweep(const Band& band, const float* x, int64_t first_filter, int64_t last_filter) const;

  Machine machine_;
  Operands operands_;
  Convolution shape_;
  WindowAxis down_, across_;
  bool is_depthwise_, has_padding_;
  int64_t pitch_;  // From one row to the next, with any padding.
  Ints runs_;      // As a `Patch` has them.
  int64_t depth_;
  int64_t bands_ = 1, band_rows_ = 1, slices_ = 1;  // Of one image, and of the filters.
  int64_t block_runs_ = 1, block_filters_ = 1;      // Of a block of weights.
  int64_t room_ = 0;
  float least_ = -HUGE_VALF, most_ = HUGE_VALF;
  std::vector<Finish> finishes_;
  Memory weights_;
  Out rooms_;
};

/// The activation and the bounds of a FusedConvolution, on `y`. Empty if it has none.
DirectConvolution::Finish activation_of(const Machine& machine, const Node& node, Out y);

}  // namespace solder::cpu
