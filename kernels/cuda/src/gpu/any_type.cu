// Kernels for every numeric type: masks, indices, casts, and what the float32 kernels leave.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "arithmetic.cuh"

namespace solder::cuda {
namespace {

constexpr bool is_real(DType dtype) {
  return dtype == DType::float32 || dtype == DType::float64 || dtype == DType::float16 ||
         dtype == DType::bfloat16;
}

template <class T>
__device__ __forceinline__ T load(Source x, int64_t i) {
  const auto as = [&]<class Stored>(Stored) { return static_cast<const Stored*>(x.data)[i]; };
  if constexpr (std::is_floating_point_v<T>) {
    switch (x.dtype) {
      case DType::float32: return as(float{});
      case DType::float64: return as(double{});
      case DType::float16: return __half2float(as(__half{}));
      case DType::bfloat16: return __bfloat162float(as(__nv_bfloat16{}));
      default: break;
    }
  }
  switch (x.dtype) {
    case DType::boolean: return as(uint8_t{}) != 0;
    case DType::uint8: return as(uint8_t{});
    case DType::int8: return as(int8_t{});
    case DType::uint16: return as(uint16_t{});
    case DType::int16: return as(int16_t{});
    case DType::uint32: return as(uint32_t{});
    case DType::int32: return as(int32_t{});
    case DType::int64: return static_cast<T>(as(int64_t{}));
    default: return 0;
  }
}

/// As `write_element` converts: truncated, within int64, and 0 for NaN.
template <class T>
__device__ __forceinline__ int64_t to_integer(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    if (is_nan(value)) return 0;
    if (std::abs(value) >= 0x1p63) return value > 0 ? INT64_MAX : INT64_MIN;
  }
  return static_cast<int64_t>(value);
}

template <class T>
__device__ __forceinline__ void store(Target y, int64_t i, T value) {
  const auto put = [&]<class Stored>(Stored stored) { static_cast<Stored*>(y.data)[i] = stored; };
  switch (y.dtype) {
    case DType::float32: return put(static_cast<float>(value));
    case DType::float64: return put(static_cast<double>(value));
    case DType::float16: return put(__double2half(static_cast<double>(value)));
    case DType::bfloat16: return put(__float2bfloat16(static_cast<float>(value)));
    case DType::boolean: return put(static_cast<uint8_t>(value != 0));
    case DType::uint8:
    case DType::int8: return put(static_cast<uint8_t>(to_integer(value)));
    case DType::uint16:
    case DType::int16: return put(static_cast<uint16_t>(to_integer(value)));
    case DType::uint32:
    case DType::int32: return put(static_cast<uint32_t>(to_integer(value)));
    default: return put(to_integer(value));
  }
}

template <class T>
__device__ __forceinline__ T modulo(T a, T b, bool truncates) {
  T rest = 0;
  if constexpr (std::is_floating_point_v<T>) {
    rest = std::fmod(a, b);
  } else if (b != -1) {
    rest = a % b;
  }
  return !truncates && rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T>
__device__ __forceinline__ T compute_any(const AnyMap& args, T a, T b, T c) {
  const Scalar op = args.op;
  if (std::is_integral_v<T> && b == 0 &&
      (op == Scalar::div || op == Scalar::mod || op == Scalar::fmod)) {
    report(args.site, Fault::Kind::division, 0, 0);
    return 0;
  }
  switch (op) {
    case Scalar::mod:
    case Scalar::fmod: return modulo(a, b, op == Scalar::fmod);
    case Scalar::is_nan: return is_nan(a);
    case Scalar::logical_not: return a == 0;
    case Scalar::logical_and: return a != 0 && b != 0;
    case Scalar::logical_or: return a != 0 || b != 0;
    case Scalar::unequal: return a != b;
    case Scalar::equal: return a == b;
    case Scalar::less: return a < b;
    case Scalar::less_or_equal: return a <= b;
    case Scalar::greater: return a > b;
    case Scalar::greater_or_equal: return a >= b;
    case Scalar::where: return a != 0 ? b : c;
    default: return compute(op, a, b, c);
  }
}

template <class T>
__global__ void map(const __grid_constant__ AnyMap a) {
  for_items(a.walk.count, [&](int64_t i) {
    const Offsets<3> at(a.walk, i);
    const auto operand = [&](int k) { return load<T>(a.x[k], at.of[k]); };
    store(a.y, i, compute_any(a, operand(0), operand(1), operand(2)));
  });
}

/// A block takes one part of one result, of at least one element.
template <class T>
__global__ void reduce(const __grid_constant__ AnyReduce a) {
  for (int64_t i = blockIdx.x; i < a.kept.count * a.parts; i += gridDim.x) {
    const Division part = divide(i, a.parts);
    const int64_t first = Offsets<1>(a.kept, part.quotient).of[0];
    const T neutral =
        a.op == Scalar::add || a.op == Scalar::mul ? T(a.op == Scalar::mul) : load<T>(a.x, first);
    T total[1] = {neutral};
    for (int64_t j = part.remainder * blockDim.x + threadIdx.x; j < a.reduced.count;
         j += a.parts * blockDim.x)
      total[0] = combine(a.op, total[0], load<T>(a.x, first + Offsets<1>(a.reduced, j).of[0]));
    combine_in_block(total, neutral, [&](T p, T q) { return combine(a.op, p, q); });
    if (threadIdx.x == 0) store(a.y, i, total[0] / static_cast<T>(a.divisor));
  }
}

template <class T>
__global__ void scan(const __grid_constant__ AnyScan a) {
  for_items(a.outer * a.inner, [&](int64_t line) {
    const Division split = divide(line, a.inner);
    T total = a.op == Scalar::mul;
#pragma unroll 1
    for (int64_t i = 0; i < a.length; ++i) {
      const int64_t at =
          (split.quotient * a.length + (a.reverse ? a.length - 1 - i : i)) * a.inner +
          split.remainder;
      const T next = combine(a.op, total, load<T>(a.x, at));
      store(a.y, at, a.exclusive ? total : next);
      total = next;
    }
  });
}

template <class T>
__global__ void scatter(const __grid_constant__ AnyScatter a) {
  for_items(a.lines.count, [&](int64_t line) {
    const Offsets<2> first(a.lines, line);
#pragma unroll 1
    for (int64_t pick = 0; pick < a.picks; ++pick) {
      const int64_t from = first.of[1] + pick * a.pick_stride;
      const int64_t to = first.of[0] + index_at(a.indices, from, a.size) * a.stride;
      store(a.y, to, combine(a.op, load<T>(a.updates, from), load<T>(a.y, to)));
    }
  });
}

}  // namespace

void launch(Stream stream, const AnyMap& args) {
  const bool real = is_real(args.x[0].dtype) || is_real(args.x[1].dtype);
  start_items(stream, real ? map<double> : map<int64_t>, args.walk.count, args);
}

int64_t AnyReduce::parts_for(Stream stream, int64_t kept, int64_t reduced) {
  const int64_t room = int64_t{8} * stream.multiprocessors / std::max<int64_t>(kept, 1);
  return std::max<int64_t>(1, std::min(reduced / (int64_t{4} * kThreads), room));
}

void launch(Stream stream, const AnyReduce& args) {
  start(stream, is_real(args.x.dtype) ? reduce<double> : reduce<int64_t>,
        args.kept.count * args.parts, threads_for(ceil_div(args.reduced.count, 4), kThreads), args);
}

void launch(Stream stream, const AnyScan& args) {
  start_items(stream, is_real(args.x.dtype) ? scan<double> : scan<int64_t>, args.outer * args.inner,
              args);
}

void launch(Stream stream, const AnyScatter& args) {
  start_items(stream, is_real(args.y.dtype) ? scatter<double> : scatter<int64_t>, args.lines.count,
              args);
}

}  // namespace solder::cuda
