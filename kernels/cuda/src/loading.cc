#include "loading.h"

#include <dlfcn.h>

#include <cstdlib>

#include "solder/kernels/device.h"

namespace solder::cuda {

void* OnDemand::function(const char* name) const {
  const char* chosen = std::getenv(variable);
  void* library = dlopen(chosen ? chosen : file, RTLD_NOW | RTLD_LOCAL);
  void* found = library ? dlsym(library, name) : nullptr;
  if (!found) {
    throw DeviceFailure(
        str("{} ({}); install it, or set {} to the path of {}", need, dlerror(), variable, file));
  }
  return found;
}

}  // namespace solder::cuda
