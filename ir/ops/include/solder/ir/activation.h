#pragma once

#include <cstdint>

namespace solder {

struct Activation {
  enum Kind : uint8_t { none, relu, gelu, gelu_tanh, swish };

  Kind kind = none;
  float alpha = 1;  ///< swish(x) = x·sigmoid(alpha·x).
};

}  // namespace solder
