#pragma once

#include <cstdint>

namespace solder {

enum class Activation : uint8_t { none, relu, gelu, gelu_tanh };

}  // namespace solder
