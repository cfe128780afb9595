// Which cores an attention runs on. Tensor-core code is trusted only once it has given the plain
// kernel's results on this GPU.
#pragma once

#include "gpu.h"
#include "gpu/attention.h"

namespace solder::cuda {

class TensorCores {
 public:
  /// `warn` may be empty.
  TensorCores(const Gpu& gpu, std::function<void(const std::string&)> warn)
      : gpu_(gpu), warn_(std::move(warn)) {}

  /// The first candidate that passes, for operands of that type and the head sizes of `a`.
  Cores choose(DType dtype, const TiledAttention& a);

 private:
  std::vector<Cores> candidates() const;

  const Gpu& gpu_;
  std::function<void(const std::string&)> warn_;
  std::map<std::pair<DType, int>, Cores> chosen_;  // By type and result panels.
};

/// Gives it two stages if there is room. Returns false if there is none even for one.
bool fit_shared_memory(const Gpu& gpu, TiledAttention& a, TiledAttention::Part part);

}  // namespace solder::cuda
