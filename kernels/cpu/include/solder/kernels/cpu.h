#pragma once

#include <memory>
#include <string>
#include <vector>

#include "solder/kernels/device.h"

namespace solder {

struct CpuOptions {
  int threads = 0;                         ///< 0 takes OpenMP's default.
  std::string vector_target;               ///< One of `vector_targets()`; empty takes the best.
  std::shared_ptr<ConstantCache> weights;  ///< May be null.
};

/// Vectorised, threaded float32 kernels. Other work falls back on the reference kernels.
/// For one thread count and vector target, results are the same on every run.
std::shared_ptr<Device> make_cpu_device(const CpuOptions& options = {});

/// The instruction sets that this build has and this machine runs, best first.
std::vector<std::string> vector_targets();

}  // namespace solder
