// The instructions that C++ has no spelling for. Where the host compiler builds the kernels, the
// emulator has functions of the same names. Shared memory goes by its 32-bit addresses.
#pragma once

#include <cstdint>

#include "solder/ir/dtype.h"

#ifdef __CUDACC__
namespace solder::cuda::ptx {

__device__ __forceinline__ uint32_t dynamic_shared() {
  extern __shared__ char dynamic[];
  return static_cast<uint32_t>(__cvta_generic_to_shared(dynamic));
}

template <class T>
__device__ __forceinline__ T& shared_at(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

/// Starts to copy 16 bytes, or zeros if they do not exist.
__device__ __forceinline__ void copy_async(uint32_t to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(exists ? 16 : 0)
               : "memory");
}

/// For this thread's own.
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

__device__ __forceinline__ float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Four matrices of 8x8. Lane i gives the address of row i % 8 of matrix i / 8.
template <bool kTransposed>
__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], uint32_t row) {
#define SOLDER_LDMATRIX(form)                                                          \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                    \
               : "r"(row))
  if constexpr (kTransposed) {
    SOLDER_LDMATRIX(".trans");
  } else {
    SOLDER_LDMATRIX("");
  }
}

/// c[16,8] += a[16,16] · b[16,8], by one warp.
template <DType kType>
__device__ __forceinline__ void mma(float* c, const uint32_t* a, const uint32_t* b) {
#define SOLDER_MMA(type)                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kType == DType::float16) {
    SOLDER_MMA("f16");
  } else {
    SOLDER_MMA("bf16");
  }
}

/// Keeps the compiler from moving a use of a register across this.
__device__ __forceinline__ void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
__device__ __forceinline__ void pin(uint32_t& x) { asm volatile("" : "+r"(x)::"memory"); }

// The rest needs sm_90a.

/// Lets `wgmma` see what this thread's copies wrote.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

#define SOLDER_FOUR(i) "+f"(c[i]), "+f"(c[(i) + 1]), "+f"(c[(i) + 2]), "+f"(c[(i) + 3])
#define SOLDER_WGMMA(type, operands, ...)                                                 \
  asm volatile(                                                                           \
      "{.reg .pred adds; setp.eq.b32 adds, 0, 0; "                                        \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                         \
      " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,"  \
      "%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, " operands ";}"                          \
      : SOLDER_FOUR(0), SOLDER_FOUR(4), SOLDER_FOUR(8), SOLDER_FOUR(12), SOLDER_FOUR(16), \
        SOLDER_FOUR(20), SOLDER_FOUR(24), SOLDER_FOUR(28)                                 \
      : __VA_ARGS__)

/// Starts c[64,64] += a[64,16] · b[16,64], by four warps. Both are described, with the depth dense.
template <DType kType>
__device__ __forceinline__ void wgmma(float (&c)[32], uint64_t a, uint64_t b) {
  if constexpr (kType == DType::float16) {
    SOLDER_WGMMA("f16", "%32, %33, adds, 1, 1, 0, 0", "l"(a), "l"(b));
  } else {
    SOLDER_WGMMA("bf16", "%32, %33, adds, 1, 1, 0, 0", "l"(a), "l"(b));
  }
}

/// The same with `a` in registers, and the rows of `b` dense.
template <DType kType>
__device__ __forceinline__ void wgmma(float (&c)[32], const uint32_t* a, uint64_t b) {
  if constexpr (kType == DType::float16) {
    SOLDER_WGMMA("f16", "{%32,%33,%34,%35}, %36, adds, 1, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]),
                 "r"(a[3]), "l"(b));
  } else {
    SOLDER_WGMMA("bf16", "{%32,%33,%34,%35}, %36, adds, 1, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]),
                 "r"(a[3]), "l"(b));
  }
}

}  // namespace solder::cuda::ptx
#endif
