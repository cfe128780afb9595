#pragma once

#include <cmath>
#include <cstdint>

namespace solder {

/// The numbers that one AdamW step applies to every element.
struct AdamWStep {
  float beta1, beta2, epsilon;
  float keep;          ///< What weight decay leaves of a weight.
  float step_size;     ///< The rate, with the first moment's bias correction.
  float v_correction;  ///< The second moment's.
};

struct AdamWSettings {
  float beta1, beta2, epsilon, weight_decay;

  /// `step` counts from 1.
  constexpr AdamWStep at(float rate, int64_t step) const {
    const auto correction = [step](double beta) {
      return 1 / (1 - std::pow(beta, static_cast<double>(step)));
    };
    return {beta1,
            beta2,
            epsilon,
            1 - rate * weight_decay,
            static_cast<float>(rate * correction(beta1)),
            static_cast<float>(correction(beta2))};
  }
};

}  // namespace solder
