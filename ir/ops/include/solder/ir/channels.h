#pragma once

#include "solder/ir/attributes.h"

// What only a plan has for images with their channels last. None of it is ever in a file.

namespace solder {

/// With this attribute beside `kChannelsLast`, a convolution's weight has its second axis last too.
inline constexpr const char* kWeightsLast = "weights_last";

/// With this attribute, a region takes the axes that a sum keeps for its columns, whichever they
/// are.
inline constexpr const char* kSumsDown = "sums_down";

/// Moments gives the mean and the variance over some axes, which it keeps as ones. The two are
/// stacked along a new first axis. A kernel reads its input once.
struct Moments {
  Ints axes;

  void each(auto field) { field.required("axes", axes); }
};

// A Reorder is a Transpose that a region computes, where any other is a view.

}  // namespace solder
