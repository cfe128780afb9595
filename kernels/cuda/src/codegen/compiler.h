// From a kernel's text to what the driver loads.
#pragma once

#include <functional>
#include <string>

namespace solder::cuda {

struct Compiler {
  /// Its version, its target and its options: all that decides what it makes of a text.
  std::string identity;
  /// Threads may call it at once.
  std::function<std::string(const std::string& text)> compile;
};

/// For GPUs of ten times that compute capability. Throws, saying what to do, if there is no NVRTC.
Compiler nvrtc(int capability);
/// The one that this back end was built with: NVRTC, or the emulator's.
Compiler kernel_compiler(int capability);

}  // namespace solder::cuda
