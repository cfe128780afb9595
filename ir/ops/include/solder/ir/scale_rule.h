#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace solder {

/// The arithmetic of a `Scaling`, on its state vector, for the host and for kernels alike.
struct ScaleRule {
  /// A scale stays within these, so that it and its inverse are normal numbers.
  static constexpr float kLeast = 0x1p-126F;
  static constexpr float kMost = 0x1p126F;

  float largest;
  int window, margin;
  bool power_of_two;

  /// What an amax is scaled up to.
  constexpr float top() const { return largest / static_cast<float>(1 << margin); }
  /// Of a scale.
  constexpr uint32_t kept_bits() const { return power_of_two ? 0x7f800000U : 0x7fffffffU; }

  /// Whether the next step must measure its amax before it can scale.
  static constexpr bool is_empty(const float* state) { return state[2] == 0; }
  /// The scale for a step. `amax` matters only if the state is empty.
  constexpr float scale(const float* state, float amax) const {
    return is_empty(state) && is_usable(amax) ? scale_for(amax) : state[0];
  }
  constexpr float inverse(const float* state, float amax) const {
    return is_empty(state) && is_usable(amax) ? 1 / scale_for(amax) : state[1];
  }

  /// `next` is not `state`.
  constexpr void update(const float* state, float amax, float* next) const {
    if (!is_usable(amax)) {
      for (int i = 0; i < 2 + window; ++i) next[i] = state[i];
      return;
    }
    float greatest = next[2] = amax;
    for (int i = 3; i < 2 + window; ++i) greatest = std::max(greatest, next[i] = state[i - 1]);
    next[0] = scale_for(greatest);
    next[1] = 1 / next[0];
  }

 private:
  static constexpr bool is_usable(float amax) { return amax > 0 && amax <= 0x1.fffffep127F; }
  constexpr float scale_for(float amax) const {
    const float scale = std::clamp(top() / amax, float{kLeast}, float{kMost});
    return std::bit_cast<float>(std::bit_cast<uint32_t>(scale) & kept_bits());
  }
};

}  // namespace solder
