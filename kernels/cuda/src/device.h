#pragma once

#include "solder/kernels/device.h"

namespace solder::cuda {

std::shared_ptr<Device> make_device(const DeviceOptions& options);

}  // namespace solder::cuda
