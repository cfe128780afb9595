#include "solder/kernels/module.h"

#include "device.h"

const solder::DeviceModule* solder_device_module() {
  static const solder::DeviceModule kModule = {solder::build_version(), solder::cuda::make_device};
  return &kModule;
}
