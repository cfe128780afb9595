#pragma once

#include "common.h"

namespace solder::ops {

/// The patches of an image that a kernel meets, by a node's strides, dilations and pads. Sizes are
/// tensors with an element for each spatial axis, so they need not be known yet.
class Patches {
 public:
  Patches(const Attributes& attributes, Expr image, Expr kernel);

  int64_t axes() const { return std::ssize(strides_); }
  /// How many there are along each axis.
  Expr counts() const { return counts_; }
  /// [taps, patches]: where along that axis each tap lies, which may be in the padding.
  Expr places(int64_t axis) const;

 private:
  Ints strides_, dilations_, pads_;
  Expr kernel_, counts_;
};

/// Of such sizes, as a tensor of one element.
Expr product_of(Expr sizes);

}  // namespace solder::ops
