#pragma once

#include "solder/ir/op_geometry.h"

namespace solder {

/// The sizes of wide ∗ weights = narrow. A transposed convolution and each gradient solve that for
/// another of the three.
struct Convolution {
  int64_t batch = 1, channels = 1, filters = 1, groups = 1;
  std::vector<WindowAxis> axes;  ///< Each goes from `wide` to `narrow`.

  /// Of a Conv, a ConvTranspose or their like, with the channels last. Empty if it has more than
  /// three axes, or is the transpose of no convolution.
  static std::optional<Convolution> of(const Node& node);

  /// With the channels second, wherever they lie.
  Ints wide() const { return sizes(batch, channels, &WindowAxis::input); }
  Ints narrow() const { return sizes(batch, filters, &WindowAxis::output); }
  Ints weights() const { return sizes(filters, channels / groups, &WindowAxis::kernel); }
  /// One number for each axis.
  Ints each(int64_t WindowAxis::* member) const;
  bool is_empty() const { return element_count(wide()) == 0 || element_count(narrow()) == 0; }
  double flops() const;

 private:
  Ints sizes(int64_t first, int64_t second, int64_t WindowAxis::* member) const;
};

}  // namespace solder
