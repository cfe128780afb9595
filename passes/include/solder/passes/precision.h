#pragma once

#include <string>
#include <vector>

#include "solder/ir/scaling.h"
#include "solder/passes/pass.h"

// Unlike other passes, these change results, by rounding. They come after the fusions, and convert
// a training graph's grad ops along with their forward ops. They leave alone what goes into an
// angle, and what is quantized.

namespace solder {

/// Moves products, and the cheap ops between them, from float32 to float16 or bfloat16. Inputs,
/// outputs, parameters and optimizer state keep their types. For float16, a training graph gains
/// the states `loss_scale.value`, `loss_scale.good_steps` and `loss_scale.skipped_steps`.
Pass mixed_precision(DType half = DType::float16);

struct Fp8Options {
  ScalingRecipe recipe;
  /// Globs. A layer stays as it is if one matches its weight, its bias or its node. The pass throws
  /// if one matches nothing.
  std::vector<std::string> excluded;
  bool float16_master = false;  ///< Stores the layers' weights as scaled float16.
};

/// Gives each linear layer with a stored weight an `Fp8State`, inside fused ops too.
Pass fp8_linear(Fp8Options options = {});

/// The passes for "fp32", which has none, "fp16", "bf16", "fp8" or "bf16+fp8".
std::vector<Pass> precision_passes(std::string_view precision, const Fp8Options& options = {});

}  // namespace solder
