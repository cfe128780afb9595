#include "models.h"

#include <algorithm>

#include "solder/ir/error.h"

namespace solder::cuda {

// The H200 and the A100 are given the H100's shares of their data sheets' peaks.
GpuModel GpuModel::named(std::string_view name) {
  GpuModel model{.name = std::string(name),
                 .capability = 90,
                 .multiprocessors = 132,
                 .memory_bytes = size_t{80} << 30,
                 .shared_bytes = 227 << 10,
                 .half_flops = 650e12,
                 .attention_flops = 350e12,
                 .float_flops = 50e12,
                 .bytes_per_second = 2.6e12,
                 .link_bytes_per_second = 350e9};
  if (name == "h100") return model;
  if (name == "h200") {
    model.memory_bytes = size_t{140} << 30;
    model.bytes_per_second = 3.7e12;
    return model;
  }
  if (name != "a100") fail("unknown GPU '{}'; choose from a100, h100, h200", name);
  return {.name = model.name,
          .capability = 80,
          .multiprocessors = 108,
          .memory_bytes = size_t{80} << 30,
          .shared_bytes = 163 << 10,
          .half_flops = 205e12,
          .attention_flops = 110e12,
          .float_flops = 14.5e12,
          .bytes_per_second = 1.6e12,
          .link_bytes_per_second = 190e9};
}

GpuModel GpuModel::of(const cudaDeviceProp& gpu) {
  const bool has_more_memory = gpu.totalGlobalMem > size_t{100} << 30;
  GpuModel model = named(gpu.major < 9 ? "a100" : (has_more_memory ? "h200" : "h100"));
  model.name = gpu.name;
  model.capability = 10 * gpu.major + gpu.minor;
  model.multiprocessors = gpu.multiProcessorCount;
  model.memory_bytes = gpu.totalGlobalMem;
  model.shared_bytes = static_cast<int>(gpu.sharedMemPerBlockOptin);
  return model;
}

double GpuModel::seconds_for(const Launch& launch, bool allows_tf32) const {
  constexpr double kLaunchSeconds = 2e-6;
  if (launch.kind == Launch::Kind::collective) {
    return kLaunchSeconds * static_cast<double>(launch.processes) +
           static_cast<double>(launch.sent_bytes) / link_bytes_per_second;
  }
  const bool is_library = launch.threads == 0;
  double rate = float_flops;
  if (is_float8(launch.operands)) {
    rate = 2 * half_flops;
  } else if (is_half(launch.operands)) {
    rate = launch.kind == Launch::Kind::attention ? attention_flops : half_flops;
  } else if (allows_tf32 && is_library) {
    rate = half_flops / 2;
  }
  return kLaunchSeconds +
         std::max(launch.flops / rate, static_cast<double>(launch.bytes) / bytes_per_second);
}

}  // namespace solder::cuda
