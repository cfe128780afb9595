#include "solder/passes/precision.h"

namespace solder {

std::vector<Pass> precision_passes(std::string_view precision, const Fp8Options& options) {
  if (precision == "fp32") return {};
  if (precision == "fp16") return {mixed_precision(DType::float16)};
  if (precision == "bf16") return {mixed_precision(DType::bfloat16)};
  if (precision == "fp8") return {fp8_linear(options)};
  if (precision == "bf16+fp8") return {fp8_linear(options), mixed_precision(DType::bfloat16)};
  fail("unknown precision '{}'; choose from fp32, fp16, bf16, fp8, bf16+fp8", precision);
}

}  // namespace solder
