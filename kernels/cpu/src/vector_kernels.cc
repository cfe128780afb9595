// Compiles the inner loops for each instruction set, and picks those that this machine runs.
#include "vector_kernels.h"

#include <algorithm>
#include <vector>

// Sets that add nothing for float32 would only cost compile time, and sets whose vectors have no
// fixed size cannot keep a tile in an array.
#define HWY_DISABLED_TARGETS                                                         \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2 | \
   HWY_NEON_BF16 | HWY_ALL_SVE | HWY_RVV)
#define HWY_TARGET_INCLUDE "vector_kernels.cc"
#include <hwy/foreach_target.h>

#include "vector_epilogue-inl.h"
#include "vector_few_rows-inl.h"
#include "vector_gemm-inl.h"
#include "vector_images-inl.h"
#include "vector_integers-inl.h"
#include "vector_rounding-inl.h"
#include "vector_rows-inl.h"

namespace solder::cpu::HWY_NAMESPACE {

inline constexpr VectorKernels kKernels = {
    .panel_width = kPanelWidth,
    .pack_panels = pack_panels<float>,
    .pack_half_panels = pack_half_panels,
    .pack_strips = pack_strips,
    .transpose = transpose,
    .multiply = multiply,
    .multiply_few = multiply_few,
    .convolve = convolve,
    .finish = finish,
    .apply_gate = apply_gate,
    .layer_norm = layer_norm,
    .layer_norm_grad = layer_norm_grad,
    .softmax = softmax,
    .softmax_grad = softmax_grad,
    .sum = sum,
    .greatest = greatest,
    .filter = filter,
    .add_rows = add_rows,
    .merge_moments = merge_moments,
    .unary = unary,
    .binary = binary,
    .less = less,
    .select = select,
    .with_scalars = with_scalars,
    .stencil = stencil,
    .pick = pick,
    .activation_grad = activation_grad,
    .sgd = sgd,
    .adamw = adamw,
    .widen = widen,
    .narrow = narrow,
    .amax = amax,
    .round_to_float8 = round_to_float8,
    .span_with_zero = span_with_zero,
    .quantize = quantize,
    .settle_sums = settle_sums,
    .burn = burn,
};

}  // namespace solder::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace solder::cpu {

std::span<const VectorKernels> vector_kernels() {
  static const std::vector<VectorKernels> kSupported = [] {
    std::vector<VectorKernels> supported;
    for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
      const VectorKernels* kernels = nullptr;
#define SOLDER_OFFER(TARGET, NAMESPACE) \
  if (target == (TARGET)) kernels = &NAMESPACE::kKernels;
      HWY_VISIT_TARGETS(SOLDER_OFFER)
      if (kernels) supported.emplace_back(*kernels).name = hwy::TargetName(target);
    }
    return supported;
  }();
  return kSupported;
}

}  // namespace solder::cpu
#endif
