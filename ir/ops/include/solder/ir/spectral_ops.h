#pragma once

#include "solder/ir/op.h"

namespace solder {
namespace attr {

struct Dft {
  bool inverse = false;
  /// The spectrum, whether result or operand, is the first half of a real signal's.
  bool onesided = false;
  void each(auto field) {
    field("inverse", inverse);
    field("onesided", onesided);
  }
};

}  // namespace attr

/// Where a DFT works, and on how many points.
struct DftExtent {
  int64_t axis = 0;
  Dim length;

  /// Empty if the axis is not known yet.
  static std::optional<DftExtent> of(const Signature& dft);
};

}  // namespace solder
