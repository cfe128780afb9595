#pragma once

// Φ(-|x|) = exp(-x²/2) · t · P(t), with t = 1 / (1 + kNormalTailSlope·|x|). A minimax fit, with
// relative error 1.2e-7 up to |x| = 13. GELU's derivative needs that same exponential.

namespace solder {

inline constexpr float kNormalTailSlope = 0.3F;

/// P's coefficients, from the highest power down. A macro, since neither a GPU nor a function that
/// is compiled for one instruction set can inline whatever else would hold them.
#define SOLDER_NORMAL_TAIL_COEFFICIENTS                                                           \
  0.0361977007, -0.159390623, 0.210140395, -0.0571883449, 0.130427947, 0.0993435175, 0.120846129, \
      0.119623222

}  // namespace solder
