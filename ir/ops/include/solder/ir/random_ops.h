// The ops whose results are random numbers. As on a Dropout, `seed` is the id of a node's stream.
#pragma once

#include "solder/ir/op.h"

namespace solder {
namespace attr {

struct RandomNormal {
  float mean = 0;
  float scale = 1;
  void each(auto field) {
    field("mean", mean);
    field("scale", scale);
  }
};

struct RandomUniform {
  float low = 0;
  float high = 1;
  void each(auto field) {
    field("low", low);
    field("high", high);
  }
};

}  // namespace attr

/// Whether it is one of them. Unlike a dropout, they draw in evaluation too.
bool draws_numbers(const Node& node);

/// Whether it draws a dropout mask.
inline bool draws_a_mask(const Node& node) {
  return node.def() && !is_pure(node) && !draws_numbers(node);
}

}  // namespace solder
