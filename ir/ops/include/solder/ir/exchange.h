#pragma once

#include <string>

#include "solder/ir/builder.h"

namespace solder {

/// An Exchange is one call among the processes that train together. It is never in a file.
///
/// Its first input is only for order: every process must make its calls in the same one. It has a
/// flat result for each other input.
struct Exchange {
  enum class Kind : uint8_t {
    sum,      ///< Of float32, over all processes.
    max,      ///< The same.
    scatter,  ///< Each process gets its own part of the sum.
    gather,   ///< Each process gets the parts of all, end to end.
  };

  Kind kind = Kind::sum;
  int64_t processes = 1;

  static Exchange of(const Node& node);
  /// With nothing before it.
  Exprs emit(const Exprs& tensors) const;
  /// As NCCL has it, such as "AllReduce".
  const char* name() const;
};

}  // namespace solder
