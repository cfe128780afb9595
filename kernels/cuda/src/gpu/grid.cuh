// Launching a grid, finding a thread's work in it, and combining its threads' results.
#pragma once

#include <algorithm>

#include "costs.h"

namespace solder::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kWholeWarp = 0xffffffff;
inline constexpr int kThreads = 256;

/// Whole warps for `wanted` threads, up to `most`.
constexpr unsigned threads_for(int64_t wanted, int64_t most) {
  return static_cast<unsigned>(std::clamp<int64_t>(ceil_div(wanted, kWarp) * kWarp, kWarp, most));
}

/// Launches at most `blocks` blocks, so every kernel loops over its work.
template <class Args>
void start(Stream stream, void (*kernel)(Args), int64_t blocks, dim3 threads, Args args,
           Launch cost, int shared_bytes = 0) {
  if (blocks == 0) return;
  cost.blocks = std::min(blocks, int64_t{64} * stream.multiprocessors);
  cost.threads = cost.blocks * threads.x * threads.y;
  if (stream.listing) return stream.listing->push_back(cost);
  if (shared_bytes > 0) {
    check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel),
                               cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
          "cudaFuncSetAttribute");
  }
  void* arguments[] = {&args};
  check(
      cudaLaunchKernel(kernel, dim3(cost.blocks), threads, arguments, shared_bytes, stream.handle),
      "cudaLaunchKernel");
}
template <class Args>
void start(Stream stream, void (*kernel)(Args), int64_t blocks, dim3 threads, const Args& args) {
  start(stream, kernel, blocks, threads, args, cost_of(args));
}

/// For a kernel that calls `for_items(count, ...)`.
template <class Args>
void start_items(Stream stream, void (*kernel)(Args), int64_t count, const Args& args) {
  start(stream, kernel, ceil_div(count, kThreads), kThreads, args);
}

template <class Body>
__device__ __forceinline__ void for_items(int64_t count, Body body) {
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += step) body(i);
}

/// Calls `body(0)` to `body(kCount - 1)`, unrolled, so that the arrays it indexes stay in
/// registers.
template <int kCount, class Body>
__device__ __forceinline__ void unrolled(Body body) {
#pragma unroll
  for (int k = 0; k < kCount; ++k) body(k);
}

struct Division {
  int64_t quotient, remainder;
};

/// For numbers that are not negative. A GPU divides 32-bit ones several times faster.
__device__ __forceinline__ Division divide(int64_t a, int64_t b) {
  const int64_t quotient =
      ((a | b) >> 32) == 0 ? int64_t{static_cast<uint32_t>(a) / static_cast<uint32_t>(b)} : a / b;
  return {quotient, a - quotient * b};
}

/// Each operand's offset at one point of a walk.
template <int kOperands>
struct Offsets {
  int64_t of[kOperands] = {};

  __device__ __forceinline__ Offsets(const Walk<kOperands>& walk, int64_t index) {
#pragma unroll 1
    for (int axis = walk.rank - 1; axis >= 0; --axis) {
      const Division split = axis == 0 ? Division{0, index} : divide(index, walk.sizes[axis]);
      for (int k = 0; k < kOperands; ++k) of[k] += split.remainder * walk.strides[k][axis];
      index = split.quotient;
    }
  }
};

/// Combines each of `values` over a one-dimensional block, in a fixed order. All threads call it,
/// and all get the results. Combining with `neutral` changes nothing.
template <class T, int kCount, class Combine>
static __device__ __forceinline__ void combine_in_block(T (&values)[kCount], T neutral,
                                                        Combine combine) {
  const auto exchange = [&](unsigned distance) {
    for (T& value : values) value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  };
  unrolled<5>([&](int k) { exchange(1 << k); });
  if (blockDim.x == kWarp) return;
  __shared__ T of_warp[kCount][kWarp];
  if (threadIdx.x % kWarp == 0)
    unrolled<kCount>([&](int k) { of_warp[k][threadIdx.x / kWarp] = values[k]; });
  __syncthreads();
  const unsigned warps = blockDim.x / kWarp;
  const unsigned mine = threadIdx.x & (~0U >> __clz(static_cast<int>(warps - 1)));
  unrolled<kCount>([&](int k) { values[k] = mine < warps ? of_warp[k][mine] : neutral; });
#pragma unroll 1
  for (unsigned distance = 1; distance < warps; distance *= 2) exchange(distance);
  __syncthreads();
}

template <int kCount>
static __device__ __forceinline__ void sum_in_block(float (&values)[kCount]) {
  combine_in_block(values, 0.0F, [](float a, float b) { return a + b; });
}

__device__ inline void report(FaultSite site, Fault::Kind kind, int64_t index, int64_t size) {
  if (atomicCAS(&site.fault->site, 0U, site.id) != 0) return;
  site.fault->kind = kind;
  site.fault->index = index;
  site.fault->size = size;
}

/// Index `i`, counted from the front. One that is out of range is reported, and becomes 0.
__device__ __forceinline__ int64_t index_at(const Indices& indices, int64_t i, int64_t size) {
  const int64_t index = indices.is_int64 ? static_cast<const int64_t*>(indices.data)[i]
                                         : static_cast<const int32_t*>(indices.data)[i];
  if (index >= -size && index < size) return index < 0 ? index + size : index;
  report(indices.site, Fault::Kind::index, index, size);
  return 0;
}

}  // namespace solder::cuda
