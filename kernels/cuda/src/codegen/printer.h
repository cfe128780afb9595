// A tape as CUDA.
#pragma once

#include "codegen/grid.h"

namespace solder::cuda {

/// The text has nothing of the model's but its arithmetic, its scalar constants and the sizes that
/// it fixes. So layers share it, and so do inputs of other sizes.
struct PrintedKernel {
  struct Pointer {
    enum class To : uint8_t { input, output, lines, table, random, fault };

    To to;
    const Value* value = nullptr;    ///< The lines are those of the sum that gives it.
    int64_t offset = 0;              ///< In bytes.
    const Filter* filter = nullptr;  ///< That the table is of.
  };

  std::string settings, body;
  std::vector<Pointer> pointers;
  std::vector<int64_t> numbers;
  /// If it has scales: the number that makes a launch a rehearsal, which ends at once unless one of
  /// them needs its amax.
  std::optional<size_t> rehearses;

  PrintedKernel(const Tape& tape, const Grid& grid);

  /// For a launch that takes up to so many tensors.
  std::string text(size_t parts) const;
};

/// As the prelude's `Window` reads it.
Tensor table_of(const Filter& filter);

}  // namespace solder::cuda
