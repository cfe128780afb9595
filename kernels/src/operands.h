#pragma once

#include <map>

#include "solder/kernels/block_steps.h"

namespace solder {

/// One kernel's floating-point operands, in a type that the device's steps take. Where that is not
/// their own, they pass through float32 scratch memory.
class Operands {
 public:
  Operands(const BlockSteps& steps, KernelContext& context) : steps_(steps), context_(context) {}

  /// Absent if the node lacks it.
  In input(size_t slot);
  /// For the `b` of a product, which takes any type.
  In weight(size_t slot) { return context_.input<float>(slot); }
  Out output(size_t slot = 0);
  Out scratch(int64_t count);
  Out output_or_scratch(size_t slot, int64_t count) {
    return context_.node().output(slot) ? output(slot) : scratch(count);
  }
  /// As `KernelContext::scratch_after`.
  Out scratch_after(size_t input);

  /// The whole kernel: `work` with the conversions before and after it.
  Kernel around(const std::vector<Kernel>& work);

 private:
  bool must_widen(const Value* value) const {
    return value && is_half(value->dtype()) && !steps_.takes_halves();
  }

  const BlockSteps& steps_;
  KernelContext& context_;
  std::map<size_t, Out> inputs_, outputs_;
  std::vector<Kernel> before_, after_;
};

}  // namespace solder
