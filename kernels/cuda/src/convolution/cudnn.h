// All that Solder asks of cuDNN, which is loaded only when a convolution is first needed.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <functional>

#include "solder/kernels/convolution.h"

namespace solder::cuda {

/// The three tensors of a `Convolution`, each with its channels last.
enum class Party : uint8_t { wide, weights, narrow };

/// One of the three from the other two. Sums are in float32.
struct ConvolutionCall {
  Convolution shape;
  Party result = Party::narrow;
  DType dtype = DType::float32;
  /// For a narrow result, in this order. The other two need a bias.
  bool adds_residual = false, adds_bias = false, rectifies = false;

  Ints sizes_of(Party party) const {
    return party == Party::wide ? shape.wide()
                                : (party == Party::narrow ? shape.narrow() : shape.weights());
  }
  size_t bytes_of(Party party) const { return byte_size(dtype, sizes_of(party)); }
};

struct ConvolutionOperands {
  std::array<const void*, 3> parties{};
  const void *bias = nullptr, *residual = nullptr;
  void* workspace = nullptr;
};

/// One way to compute a call.
struct Engine {
  std::string family;  ///< The library's version, and the number that it gives to the method.
  size_t workspace_bytes = 0;
  std::function<void(const ConvolutionOperands&)> run;
};

/// Offers the engines that give the same bits on each run and round no more than a plain sum does,
/// the library's best guess first, until `take` returns true.
using EngineSource =
    std::function<void(const ConvolutionCall& call, const std::function<bool(Engine)>& take)>;

/// Throws, saying what to do, if there is no cuDNN.
EngineSource open_cudnn(cudaStream_t stream, bool allows_tf32);

/// The one that this back end was built with: cuDNN's, or the emulator's.
void* cudnn_function(const char* name);

}  // namespace solder::cuda
