#pragma once

#include <cstdint>

#include "solder/ir/activation.h"
#include "solder/kernels/random.h"

namespace solder {

/// What is done to each element on its way to memory, in this order. Null and `none` skip a step.
/// `bias` is indexed by column; the other arrays are laid out like the result.
template <template <class> class Pointer>
struct BasicEpilogue {
  Pointer<const float> bias{};
  Activation activation;
  Pointer<const RandomState> random{};  ///< Draws a mask and applies it.
  Pointer<const uint8_t> saved_mask{};  ///< Applies this mask.
  DropoutRule dropout;
  Pointer<const float> factor{};
  float scale = 1;
  Pointer<const float> addend{};
  float addend_scale = 1;

  Pointer<float> slope{};  ///< Receives the derivative of activation and dropout.
  Pointer<uint8_t> mask{};

  bool is_empty() const {
    return !bias && activation.kind == Activation::none && scale == 1 && !random && !saved_mask &&
           !factor && !addend && !slope && !mask;
  }
};

template <class T>
using Address = T*;
using Epilogue = BasicEpilogue<Address>;

}  // namespace solder
