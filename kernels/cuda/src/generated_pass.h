// A generated kernel for a formula that a library's call leaves to be done.
#pragma once

#include "gpu.h"

namespace solder::cuda {

class GeneratedPass {
 public:
  GeneratedPass();

  /// In float32.
  Expr operand(In buffer, const Ints& sizes);
  /// `to` may be an operand that is read element for element.
  Kernel kernel(const Gpu& gpu, KernelContext& context, Expr result, Out to);

 private:
  Graph graph_;
  Builder builder_;
  std::unordered_map<const Value*, In> buffers_;
};

}  // namespace solder::cuda
