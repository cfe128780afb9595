// In place of convolution/cudnn.cc, where cuDNN's headers were not found.
#include "convolution/cudnn.h"
#include "solder/kernels/device.h"

solder::cuda::EngineSource solder::cuda::open_cudnn(cudaStream_t /*stream*/, bool /*allows_tf32*/) {
  throw DeviceFailure(
      "a convolution on a GPU needs cuDNN 9, and Solder was built without its headers; install "
      "them and build again");
}
