// NVRTC is loaded only when a kernel is first needed.
#include <dlfcn.h>
#include <nvrtc.h>

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "codegen/compiler.h"
#include "solder/kernels/device.h"

namespace solder::cuda {
namespace {

#define SOLDER_NVRTC(function) reinterpret_cast<decltype(&(function))>(find(#function))

class Nvrtc {
 public:
  explicit Nvrtc(int capability) {
    const char* chosen = std::getenv("SOLDER_NVRTC");
    library_ = dlopen(chosen ? chosen : "libnvrtc.so.13", RTLD_NOW | RTLD_LOCAL);
    if (!library_) {
      throw DeviceFailure(
          str("cannot compile CUDA kernels without NVRTC ({}); install the CUDA 13 toolkit, or set "
              "SOLDER_NVRTC to the path of libnvrtc.so.13",
              dlerror()));
    }
    int count = 0;
    check(SOLDER_NVRTC(nvrtcGetNumSupportedArchs)(&count));
    std::vector<int> known(count);
    check(SOLDER_NVRTC(nvrtcGetSupportedArchs)(known.data()));
    // The driver finishes the work for a GPU that is newer than NVRTC.
    gives_ptx_ = std::ranges::count(known, capability) == 0;
    // As in the other kernels, a product is never fused with a sum unasked.
    options_ = {gives_ptx_ ? str("-arch=compute_{}", capability < 89 ? 80 : 89)
                           : str("-arch=sm_{}", capability),
                "-std=c++17",
                "--fmad=false",
                "-default-device",
                "-minimal",
                "--no-cache",
                "-w"};
  }

  std::string identity() const {
    int major = 0;
    int minor = 0;
    check(SOLDER_NVRTC(nvrtcVersion)(&major, &minor));
    return str("NVRTC {}.{} {}", major, minor, join(options_, " "));
  }

  std::string operator()(const std::string& text) const {
    nvrtcProgram program = nullptr;
    check(SOLDER_NVRTC(nvrtcCreateProgram)(&program, text.c_str(), "kernel", 0, nullptr, nullptr));
    const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owner(
        &program, SOLDER_NVRTC(nvrtcDestroyProgram));
    const auto fetch = [&](auto size_of, auto get) {
      size_t size = 0;
      check(size_of(program, &size));
      std::string bytes(size, '\0');
      check(get(program, bytes.data()));
      return bytes;
    };
    std::vector<const char*> options;
    for (const std::string& option : options_) options.push_back(option.c_str());
    if (SOLDER_NVRTC(nvrtcCompileProgram)(program, static_cast<int>(options.size()),
                                          options.data()) != NVRTC_SUCCESS) {
      const std::string log =
          fetch(SOLDER_NVRTC(nvrtcGetProgramLogSize), SOLDER_NVRTC(nvrtcGetProgramLog));
      throw DeviceFailure(str("NVRTC cannot compile a kernel: {}", log.substr(0, log.find('\0'))));
    }
    return gives_ptx_ ? fetch(SOLDER_NVRTC(nvrtcGetPTXSize), SOLDER_NVRTC(nvrtcGetPTX))
                      : fetch(SOLDER_NVRTC(nvrtcGetCUBINSize), SOLDER_NVRTC(nvrtcGetCUBIN));
  }

 private:
  void* find(const char* function) const {
    void* address = dlsym(library_, function);
    if (!address)
      throw DeviceFailure(str("this NVRTC has no {}; Solder needs that of CUDA 13", function));
    return address;
  }
  void check(nvrtcResult status) const {
    if (status != NVRTC_SUCCESS)
      throw DeviceFailure(str("NVRTC failed: {}", SOLDER_NVRTC(nvrtcGetErrorString)(status)));
  }

  void* library_;  // It stays loaded.
  bool gives_ptx_;
  std::vector<std::string> options_;
};

#undef SOLDER_NVRTC

}  // namespace

Compiler nvrtc(int capability) {
  const Nvrtc library(capability);
  return {library.identity(), library};
}

}  // namespace solder::cuda
