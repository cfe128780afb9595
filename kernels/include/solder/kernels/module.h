#pragma once

#include "solder/kernels/device.h"

namespace solder {

/// Solder's version, such as "0.1.0".
const char* build_version();

/// What a device in a shared library offers. It shares C++ types with the program that loads it,
/// so the two must be of one version.
struct DeviceModule {
  const char* version;
  std::shared_ptr<Device> (*make)(const DeviceOptions& options);
};

}  // namespace solder

/// The one symbol that such a library exports.
extern "C" const solder::DeviceModule* solder_device_module();
