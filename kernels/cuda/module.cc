#include "solder/kernels/module.h"

#include "device.h"
#include "status.h"

namespace solder::cuda {
namespace {

// The runtime is linked in, so the CUDA that this runs on is the driver's.
CudaVersions versions() {
  const auto cuda = [](int number) {
    return number > 0 ? str("{}.{}", number / 1000, number % 1000 / 10) : "";
  };
  const auto cublas = [](size_t number) {
    return str("{}.{}.{}", number / 10000, number / 100 % 100, number % 100);
  };
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess) driver = 0;
  return {cuda(CUDART_VERSION), cuda(driver), cublas(CUBLAS_VERSION), cublas(cublasLtGetVersion())};
}

}  // namespace
}  // namespace solder::cuda

const solder::DeviceModule* solder_device_module() {
  static const solder::DeviceModule kModule = {SOLDER_VERSION, solder::cuda::make_device,
                                               solder::cuda::versions};
  return &kModule;
}
