// The 8-bit and 4-bit floats, and the 4-bit and 2-bit integers. Only casts compute with them.
#pragma once

#include <cstdint>

#include "solder/ir/dtype.h"

namespace solder {

bool is_small_float(DType dtype);
bool is_small_integer(DType dtype);
inline bool is_small(DType dtype) { return is_small_float(dtype) || is_small_integer(dtype); }

/// How a number becomes a small float.
struct SmallRounding {
  enum class Toward : uint8_t { up, down, nearest };

  /// What is too large, even infinity, becomes the largest finite value. If not, it becomes
  /// infinity or else NaN, where the type has either.
  bool saturates = true;
  /// Only for float8e8m0, which holds powers of two. The others round to the nearest even.
  Toward toward = Toward::up;
};

/// Element `index` of an array. Of those that share a byte, the first has the lowest bits.
double read_small(const void* data, DType dtype, int64_t index);
/// An integer rounds to the nearest even, and wraps.
void write_small(void* data, DType dtype, int64_t index, double value, SmallRounding rounding = {});

}  // namespace solder
