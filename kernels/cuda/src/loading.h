#pragma once

namespace solder::cuda {

/// One of NVIDIA's libraries that only some models need.
struct OnDemand {
  const char* file;
  const char* variable;  ///< Of the environment, which gives another path.
  const char* need;

  /// Throws, saying how to get it, if it cannot be loaded.
  void* function(const char* name) const;
};

inline constexpr OnDemand kCudnnLibrary = {"libcudnn.so.9", "SOLDER_CUDNN",
                                           "a convolution on a GPU needs cuDNN 9"};
inline constexpr OnDemand kNcclLibrary = {"libnccl.so.2", "SOLDER_NCCL",
                                          "training on several GPUs needs NCCL 2"};

}  // namespace solder::cuda
