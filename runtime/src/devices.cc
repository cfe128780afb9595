#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>

#include "solder/kernels/cpu.h"
#include "solder/kernels/module.h"
#include "solder/kernels/reference.h"
#include "solder/runtime/executor.h"

namespace solder {
namespace {

/// Beside the program if it is there, else wherever the system's loader finds it.
std::string cuda_module_path() {
  constexpr const char* kName = "libsolder_cuda.so";
  if (const char* path = std::getenv("SOLDER_CUDA_BACKEND"); path && *path) return path;
  std::error_code error;
  const auto program = std::filesystem::read_symlink("/proc/self/exe", error);
  const auto beside = program.parent_path().parent_path() / "lib" / kName;
  return !program.empty() && std::filesystem::exists(beside, error) ? beside.string() : kName;
}

/// It stays loaded: its kernels may outlive any one device.
const DeviceModule& load_cuda_module() {
  const std::string path = cuda_module_path();
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) {
    fail("cannot load the CUDA back end ({}); it needs the CUDA toolkit to build and to run",
         std::string(dlerror()));
  }
  const auto entry =
      reinterpret_cast<decltype(&solder_device_module)>(dlsym(library, "solder_device_module"));
  if (!entry) fail("{} is not a Solder back end", path);
  if (const std::string_view version = entry()->version; version != build_version())
    fail("{} is for Solder {}, and this is {}", path, version, build_version());
  return *entry();
}

}  // namespace

std::shared_ptr<Device> make_device(std::string_view name, const DeviceOptions& options) {
  if (name == "cpu") return make_cpu_device({options.threads});
  if (name == "cuda") return load_cuda_module().make(options);
  if (name == "reference") return make_reference_device();
  fail("unknown device '{}'; choose from cpu, cuda, reference", name);
}

}  // namespace solder
