// The kinds of GPU whose speed a plan can estimate.
#pragma once

#include <cuda_runtime_api.h>

#include <string>
#include <string_view>

#include "solder/kernels/launch.h"

namespace solder::cuda {

struct GpuModel {
  std::string name;
  int capability = 0;  ///< Ten times the compute capability.
  int multiprocessors = 0;
  size_t memory_bytes = 0;
  int shared_bytes = 0;  ///< The most that a block can have.
  /// What good kernels reach in a second, which is less than the data sheet's peak.
  double half_flops = 0, attention_flops = 0, float_flops = 0, bytes_per_second = 0;
  double link_bytes_per_second = 0;  ///< That each GPU sends in a collective.

  /// Throws, with the names that there are, if there is no such one.
  static GpuModel named(std::string_view name);
  /// A real GPU, with the rates of the nearest one that has a name.
  static GpuModel of(const cudaDeviceProp& gpu);

  double seconds_for(const Launch& launch, bool allows_tf32) const;
};

}  // namespace solder::cuda
