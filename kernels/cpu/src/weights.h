#pragma once

#include <map>
#include <mutex>

#include "solder/kernels/device.h"

namespace solder::cpu {

/// Constants in the layouts that kernels want, each made once for all the plans that are alive.
class PackedWeights {
 public:
  /// `layout` tells one way of packing `weight` from another. `pack` fills `bytes` bytes.
  Memory get(const Tensor& weight, const std::string& layout, size_t bytes,
             const std::function<void(void*)>& pack);

 private:
  struct Packed {
    Tensor source;  // Keeps its address from being used again.
    Memory memory;
  };
  std::mutex mutex_;
  std::map<std::pair<const void*, std::string>, std::weak_ptr<Packed>> known_;
};

}  // namespace solder::cpu
