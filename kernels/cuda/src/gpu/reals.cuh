// Reading and writing float32, float16 and bfloat16 as float.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <bit>

#include "grid.cuh"

namespace solder::cuda {

__device__ __forceinline__ float widen(DType dtype, uint16_t half) {
  return dtype == DType::float16 ? __half2float(__half_raw{half})
                                 : std::bit_cast<float>(uint32_t{half} << 16);
}

__device__ __forceinline__ uint16_t narrow(DType dtype, float x) {
  return dtype == DType::float16 ? __half_raw(__float2half(x)).x
                                 : __nv_bfloat16_raw(__float2bfloat16(x)).x;
}

/// Two at once, which one instruction does. `first` is in the low bits.
__device__ __forceinline__ uint32_t narrow(DType dtype, float first, float second) {
  const auto bits = [](auto pair) { return pair.x | uint32_t{pair.y} << 16; };
  return dtype == DType::float16 ? bits(__half2_raw(__floats2half2_rn(first, second)))
                                 : bits(__nv_bfloat162_raw(__floats2bfloat162_rn(first, second)));
}

__device__ __forceinline__ float get(Source x, int64_t i) {
  return x.dtype == DType::float32 ? static_cast<const float*>(x.data)[i]
                                   : widen(x.dtype, static_cast<const uint16_t*>(x.data)[i]);
}

__device__ __forceinline__ void put(Target y, int64_t i, float value) {
  if (y.dtype == DType::float32) {
    static_cast<float*>(y.data)[i] = value;
  } else {
    static_cast<uint16_t*>(y.data)[i] = narrow(y.dtype, value);
  }
}

}  // namespace solder::cuda
