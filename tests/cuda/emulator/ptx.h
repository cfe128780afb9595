// The instructions of kernels/cuda/src/gpu/ptx.cuh, as the PTX manual describes them.
#pragma once

#include <cmath>
#include <cstdint>

#include "solder/ir/dtype.h"

namespace solder::emulator::instructions {

/// Before each block, which has so much dynamic shared memory.
void begin_block(size_t shared_bytes);
/// The launch fails unless those bytes are the block's and aligned to their number.
void* shared_bytes_at(uint32_t address, size_t bytes);

void load_matrices(uint32_t* to, uint32_t row, bool is_transposed);
void mma(DType dtype, float* c, const uint32_t* a, const uint32_t* b);
/// `a` is in registers unless that is null.
void wgmma(DType dtype, float* c, const uint32_t* a, uint64_t described_a, uint64_t described_b);

}  // namespace solder::emulator::instructions

namespace solder::cuda::ptx {

uint32_t dynamic_shared();
void copy_async(uint32_t to, const void* from, bool exists);
void wait_for_copies();
void fence_async_proxy();
void wgmma_fence();
void wgmma_commit();
void wgmma_wait();

template <class T>
T& shared_at(uint32_t address) {
  return *static_cast<T*>(emulator::instructions::shared_bytes_at(address, sizeof(T)));
}
inline float exp2_approx(float x) { return x < -126 ? 0 : std::exp2(x); }
template <bool kTransposed>
void load_matrices(uint32_t (&to)[4], uint32_t row) {
  emulator::instructions::load_matrices(to, row, kTransposed);
}
template <DType kType>
void mma(float* c, const uint32_t* a, const uint32_t* b) {
  emulator::instructions::mma(kType, c, a, b);
}
template <DType kType>
void wgmma(float (&c)[32], uint64_t a, uint64_t b) {
  emulator::instructions::wgmma(kType, c, nullptr, a, b);
}
template <DType kType>
void wgmma(float (&c)[32], const uint32_t* a, uint64_t b) {
  emulator::instructions::wgmma(kType, c, a, 0, b);
}
void pin(auto& /*x*/) {}

}  // namespace solder::cuda::ptx
