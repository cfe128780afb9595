#pragma once

#include <string>

namespace solder {

struct Version {
  std::string solder, onnx;
  /// The toolkit's, and the driver's, which is empty if there is none.
  std::string cuda_built, cuda_running;
  std::string cublaslt_built, cublaslt_running;
  /// Why the CUDA back end does not load. If this is not empty, the four above are.
  std::string without_cuda;
};

/// Loads the CUDA back end, if there is one, to ask it.
Version version();
std::string to_string(const Version& version);

}  // namespace solder
