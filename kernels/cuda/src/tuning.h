// With `--tune`, choices are made by the stopwatch, once for each kind of GPU.
#pragma once

#include "gpu.h"

namespace solder::cuda {

/// Which of so many candidates is the fastest. They are made and timed only if the cache has no
/// answer for `key`.
size_t fastest_of(const Gpu& gpu, const std::string& key, size_t count,
                  const std::function<Kernel(size_t)>& candidate);

/// Operands to time a kernel on. In every floating-point type they are ordinary numbers.
Memory made_up_operand(const Gpu& gpu, size_t bytes);

}  // namespace solder::cuda
