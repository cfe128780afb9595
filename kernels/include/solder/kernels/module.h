#pragma once

#include "solder/kernels/device.h"

namespace solder {

/// Solder's version, such as "0.1.0".
const char* build_version();

/// Each is empty if it cannot be told.
struct CudaVersions {
  std::string cuda_built, cuda_running, cublaslt_built, cublaslt_running;
};

/// What a device in a shared library offers. It shares C++ types with the program that loads it,
/// so the two must be of one version.
struct DeviceModule {
  const char* version;
  std::shared_ptr<Device> (*make)(const DeviceOptions& options);
  CudaVersions (*versions)();
};

}  // namespace solder

/// The one symbol that such a library exports.
extern "C" const solder::DeviceModule* solder_device_module();
