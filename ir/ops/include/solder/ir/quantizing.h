#pragma once

#include "solder/ir/attributes.h"
#include "solder/ir/scale_rule.h"

// An FP8 layer in parts, for a device whose regions round to float8. None is ever in a file.
//
//   codes, amax = Quantize(x, scaling)
//   inverse, next_scaling = Rescale(scaling, amax)
//   y = ScaledMatMul(a, b, inverse_a, inverse_b)

namespace solder {

class Node;

/// Of a Quantize or a Rescale.
ScaleRule scale_rule(const Node& node);

/// Of a ScaledMatMul. Each operand is a matrix, whose rows are all but its last axis.
struct ScaledProduct {
  bool transposes_a = false, transposes_b = false;
  int64_t to = 0;

  void each(auto field) {
    field.required("transposes_a", transposes_a);
    field.required("transposes_b", transposes_b);
    field.required("to", to);
  }
};

}  // namespace solder
