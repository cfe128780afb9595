// What nvcc gives a kernel, for the host compiler. Included ahead of each kernel source.
#pragma once

// NOLINTBEGIN(readability-identifier-naming): these are CUDA's names.

// One block runs at a time, so shared memory is static. In its own section it can be poisoned.
#undef __shared__
#define __shared__ __attribute__((section("simt_shared"))) static
#define __launch_bounds__(...)

#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <source_location>

#include "ptx.h"

namespace solder::emulator {

/// A kernel with its one argument, which the launch copies.
struct KernelCall {
  void (*run)(void (*kernel)(), const void* argument);
  void (*kernel)();
  const void* argument;
  size_t bytes;
};
cudaError_t launch_kernel(const KernelCall& call, dim3 grid, dim3 block, size_t shared_bytes,
                          cudaStream_t stream);

void barrier(const char* file, unsigned line);
/// Waits for the warp, and returns the value of each lane. They last until the next call.
const uint64_t* exchange(unsigned mask, uint64_t value);
/// Waits for the warp. Then `work` runs once, on what each lane gave.
void as_warp(void* mine, void (*work)(void* const* lanes));
/// The launch fails.
[[noreturn]] void stop_thread(const char* reason);
unsigned lane();
/// True for the thread that asks first in each block.
bool is_first_of_block();

}  // namespace solder::emulator

extern uint3 threadIdx, blockIdx;
extern uint3 blockDim, gridDim;

/// Chosen over the header's own template. Like nvcc's stub, it knows the kernel's signature.
template <class Args>
cudaError_t cudaLaunchKernel(void (*kernel)(Args), dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  Args copy = *static_cast<Args*>(arguments[0]);
#if __has_builtin(__builtin_clear_padding)
  __builtin_clear_padding(&copy);  // Or old stack contents would look like host pointers.
#endif
  const auto run = [](void (*erased)(), const void* argument) {
    reinterpret_cast<void (*)(Args)>(erased)(*static_cast<const Args*>(argument));
  };
  return solder::emulator::launch_kernel(
      {run, reinterpret_cast<void (*)()>(kernel), &copy, sizeof copy}, grid, block, shared_bytes,
      stream);
}

inline void __syncthreads(std::source_location where = std::source_location::current()) {
  solder::emulator::barrier(where.file_name(), where.line());
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, unsigned distance) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  const uint64_t* lanes = solder::emulator::exchange(mask, bits);
  std::memcpy(&value, &lanes[solder::emulator::lane() ^ distance], sizeof value);
  return value;
}

inline unsigned __ballot_sync(unsigned mask, int predicate) {
  const uint64_t* lanes = solder::emulator::exchange(mask, predicate != 0);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= static_cast<unsigned>(lanes[lane]) << lane;
  return bits;
}

inline int __ffs(int bits) { return __builtin_ffs(bits); }

inline int __clz(int bits) { return __builtin_clz(bits); }
inline float __fdividef(float a, float b) { return a / b; }

inline unsigned atomicCAS(unsigned* address, unsigned expected, unsigned desired) {
  const unsigned old = *address;
  if (old == expected) *address = desired;
  return old;
}

// NOLINTEND(readability-identifier-naming)
