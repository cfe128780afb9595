#include "solder/kernels/cpu.h"
#include "solder/kernels/reference.h"
#include "solder/runtime/executor.h"

namespace solder {

std::shared_ptr<Device> make_device(std::string_view name, int threads) {
  if (name == "cpu") return make_cpu_device({threads});
  if (name == "reference") return make_reference_device();
  fail("unknown device '{}'; choose from cpu, reference", name);
}

}  // namespace solder
