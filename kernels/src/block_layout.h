#pragma once

#include <utility>

#include "solder/ir/fused_ops.h"
#include "solder/kernels/kernel.h"

namespace solder {

/// A block with its sizes, for the forward node or for its grad node.
struct BlockLayout : Block {
  int64_t rows = 0;
  int64_t input_width = 0;
  int64_t hidden_width = 0;  ///< After `expand`; with no such stage, the input's width.
  int64_t output_width = 0;

  explicit BlockLayout(const KernelContext& context);

  /// The widths before and after a stage's linear layer.
  std::pair<int64_t, int64_t> widths(const Stage& stage) const {
    return stage.weight == expand.weight
               ? std::pair(input_width, gate == Gate::none ? hidden_width : 2 * hidden_width)
               : std::pair(hidden_width, output_width);
  }
  /// This node's slot for an input of the forward op.
  size_t x(size_t slot) const { return slot == kNone ? kNone : first_input_ + slot; }
  /// A grad node's slot for an output of the forward op.
  size_t y(size_t slot) const { return slot == kNone ? kNone : first_output_ + slot; }

 private:
  size_t first_input_ = 0;
  size_t first_output_ = 0;
};

}  // namespace solder
