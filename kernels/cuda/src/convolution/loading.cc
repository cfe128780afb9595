#include <dlfcn.h>

#include <cstdlib>

#include "convolution/cudnn.h"
#include "solder/kernels/device.h"

namespace solder::cuda {

void* real_cudnn_function(const char* name) {
  const char* chosen = std::getenv("SOLDER_CUDNN");
  void* library = dlopen(chosen ? chosen : "libcudnn.so.9", RTLD_NOW | RTLD_LOCAL);
  void* function = library ? dlsym(library, name) : nullptr;
  if (!function) {
    throw DeviceFailure(
        str("a convolution on a GPU needs cuDNN 9 ({}); install it, or set SOLDER_CUDNN to the "
            "path of libcudnn.so.9",
            dlerror()));
  }
  return function;
}

}  // namespace solder::cuda
