#pragma once

#include <map>
#include <mutex>

#include "solder/kernels/device.h"

namespace solder {

/// Constants in the form that a device's kernels want, each made once for all the plans that live.
class ConstantCache {
 public:
  /// `form` tells one thing that is made from `constant` from another.
  Memory get(const Tensor& constant, const std::string& form, const std::function<Memory()>& make);

 private:
  struct Entry {
    Tensor source;  // Keeps its address from being used again.
    Memory memory;
  };
  std::mutex mutex_;
  std::map<std::pair<const void*, std::string>, std::weak_ptr<Entry>> known_;
  size_t sweep_at_ = 0;
};

}  // namespace solder
