// Four floats at a time: a thread's unit of work, and one access, of 16 bytes in float32.
#pragma once

#include <cmath>
#include <initializer_list>

#include "reals.cuh"

namespace solder::cuda {

struct alignas(16) Quad {
  float lane[4];

  /// Lane i is `f(i)`.
  template <class F>
  static __device__ __forceinline__ Quad of(F f) {
    return {{f(0), f(1), f(2), f(3)}};
  }
  static __device__ __forceinline__ Quad all(float x) { return {{x, x, x, x}}; }
  __device__ __forceinline__ float operator[](int i) const { return lane[i]; }
  __device__ __forceinline__ float sum() const { return (lane[0] + lane[1]) + (lane[2] + lane[3]); }
};

__device__ __forceinline__ Quad operator+(Quad a, Quad b) {
  return Quad::of([&](int i) { return a[i] + b[i]; });
}
__device__ __forceinline__ Quad operator*(Quad a, Quad b) {
  return Quad::of([&](int i) { return a[i] * b[i]; });
}
__device__ __forceinline__ Quad operator*(Quad a, float b) { return a * Quad::all(b); }

/// The type of arrays that each say their own.
inline constexpr DType kAnyType = DType::undefined;

/// A quad of float16 or bfloat16, as it is in memory.
template <DType kType>
struct alignas(8) Halves {
  uint32_t pair[2];

  static __device__ __forceinline__ Halves of(Quad x) {
    return {{narrow(kType, x[0], x[1]), narrow(kType, x[2], x[3])}};
  }
  __device__ __forceinline__ operator Quad() const {  // NOLINT(google-explicit-constructor)
    return Quad::of([&](int i) {
      if (kType == DType::bfloat16 && i % 2 == 1)
        return std::bit_cast<float>(pair[i / 2] & 0xffff0000U);
      return widen(kType, static_cast<uint16_t>(pair[i / 2] >> 16 * (i % 2)));
    });
  }
};

/// A quad that has been asked for. A thread waits for it only where it makes a `Quad` of it.
template <DType kType>
using Fetched = std::conditional_t<is_half(kType), Halves<kType>, Quad>;

/// A quad's place in a matrix. Unless it is whole, it may be short or off a 16-byte boundary.
/// Only a whole one may have a `kType`, which every `Source` and `Target` then has.
template <bool kWhole, DType kType = kAnyType>
struct Place {
  int64_t index;  ///< Of its first element.
  int64_t column;
  int count = 4;

  /// The quad at `column` of the row that starts at `first`.
  static __device__ __forceinline__ Place in(int64_t first, int64_t column, int64_t columns) {
    return {first + column, column,
            kWhole ? 4 : static_cast<int>(std::min<int64_t>(4, columns - column))};
  }
  __device__ __forceinline__ bool has(int lane) const { return kWhole || lane < count; }

  /// Lanes beyond the end are 0.
  __device__ __forceinline__ Quad load(const float* array) const { return read<Quad>(array); }
  __device__ __forceinline__ Quad load(Source x) const { return fetch(x); }
  __device__ __forceinline__ Fetched<kType> fetch(Source x) const {
    if constexpr (is_half(kType)) {
      return read<Halves<kType>>(static_cast<const uint16_t*>(x.data));
    } else if constexpr (kType == DType::float32) {
      return load(static_cast<const float*>(x.data));
    } else if constexpr (kWhole) {
      return as(x.dtype, [&](auto at) { return at.load(x); });
    } else {
      return Quad::of([&](int i) { return has(i) ? get(x, index + i) : 0.0F; });
    }
  }

  __device__ __forceinline__ void store(Quad x, Target y) const {
    if constexpr (is_half(kType)) {
      store(Halves<kType>::of(x), static_cast<uint16_t*>(y.data));
    } else if constexpr (kType == DType::float32) {
      store(x, static_cast<float*>(y.data));
    } else if constexpr (kWhole) {
      as(y.dtype, [&](auto at) { at.store(x, y); });
    } else {
      unrolled<4>([&](int i) {
        if (has(i)) put(y, index + i, x[i]);
      });
    }
  }
  template <class Four, class T>
  __device__ __forceinline__ void store(Four four, T* array) const {
    if constexpr (kWhole) {
      *reinterpret_cast<Four*>(array + index) = four;
    } else {
      unrolled<4>([&](int i) {
        if (has(i)) array[index + i] = four.lane[i];
      });
    }
  }

 private:
  template <class Four, class T>
  __device__ __forceinline__ Four read(const T* array) const {
    if constexpr (kWhole) {
      return *reinterpret_cast<const Four*>(array + index);
    } else {
      Four four{};
      unrolled<4>([&](int i) {
        if (has(i)) four.lane[i] = array[index + i];
      });
      return four;
    }
  }
  template <class Body>
  __device__ __forceinline__ auto as(DType dtype, Body body) const {
    if (dtype == DType::float32) return body(Place<true, DType::float32>{index, column});
    if (dtype == DType::float16) return body(Place<true, DType::float16>{index, column});
    return body(Place<true, DType::bfloat16>{index, column});
  }
};

/// For a kernel that is compiled once for whole quads of each type, and once for all else. Choosing
/// the type at run time makes a thread wait for each load before it starts the next.
template <DType kType>
using TypedPlace = Place<kType != kAnyType, kType>;

/// Calls `body<kType>()` with the type that suits rows of `columns` in those of `arrays` that
/// exist.
template <class Body>
void with_type_of(std::initializer_list<Source> arrays, int64_t columns, Body body) {
  const auto all_are = [&](DType dtype) {
    return columns % 4 == 0 &&
           std::ranges::all_of(arrays, [&](Source x) { return !x || x.dtype == dtype; });
  };
  if (all_are(DType::float32)) return body.template operator()<DType::float32>();
  if (all_are(DType::float16)) return body.template operator()<DType::float16>();
  if (all_are(DType::bfloat16)) return body.template operator()<DType::bfloat16>();
  body.template operator()<kAnyType>();
}

/// Calls `body(place)` for the quad at `column` of the row that starts at `first`.
template <class Body>
__device__ __forceinline__ void at_quad(int64_t first, int64_t column, int64_t columns, Body body) {
  if (first % 4 == 0 && column + 4 <= columns) {
    body(Place<true>::in(first, column, columns));
  } else {
    body(Place<false>::in(first, column, columns));
  }
}

constexpr int64_t quads_in(int64_t columns) { return ceil_div(columns, 4); }

/// Shares the quads of an array among the grid's threads.
template <class Body>
__device__ __forceinline__ void for_quads(int64_t count, Body body) {
  for_items(quads_in(count), [&](int64_t i) { at_quad(0, 4 * i, count, body); });
}

}  // namespace solder::cuda
