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
__device__ __forceinline__ Quad operator-(Quad a, Quad b) {
  return Quad::of([&](int i) { return a[i] - b[i]; });
}
__device__ __forceinline__ Quad operator*(Quad a, Quad b) {
  return Quad::of([&](int i) { return a[i] * b[i]; });
}
__device__ __forceinline__ Quad operator-(Quad a, float b) { return a - Quad::all(b); }
__device__ __forceinline__ Quad operator*(Quad a, float b) { return a * Quad::all(b); }

__device__ __forceinline__ Quad mul_add(Quad a, Quad b, Quad c) {
  return Quad::of([&](int i) { return std::fma(a[i], b[i], c[i]); });
}
__device__ __forceinline__ Quad mul_add(Quad a, float b, Quad c) {
  return mul_add(a, Quad::all(b), c);
}

/// A slope of 0 stops even a gradient that is not finite.
__device__ __forceinline__ Quad by_slope(Quad gradient, Quad slope) {
  return Quad::of([&](int i) { return slope[i] == 0 ? 0 : gradient[i] * slope[i]; });
}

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

/// A quad of a mask: one byte for each lane, 1 where the element is kept.
struct alignas(4) Kept {
  uint8_t lane[4];

  __device__ __forceinline__ Quad times(float scale) const {
    return Quad::of([&](int i) { return lane[i] ? scale : 0.0F; });
  }
};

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
  /// The same columns, in a matrix of one row.
  __device__ __forceinline__ Place in_row() const { return {column, column, count}; }
  __device__ __forceinline__ bool has(int lane) const { return kWhole || lane < count; }
  __device__ __forceinline__ Quad within(Quad x, float beyond = 0) const {
    return Quad::of([&](int i) { return has(i) ? x[i] : beyond; });
  }

  /// Lanes beyond the end are 0.
  __device__ __forceinline__ Quad load(const float* array) const { return read<Quad>(array); }
  __device__ __forceinline__ Kept load(const uint8_t* array) const { return read<Kept>(array); }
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

/// The quads of each array that a thread of such a kernel asks for at once, to keep memory busy.
template <DType kType>
inline constexpr int kBatch = kType == kAnyType ? 1 : (is_half(kType) ? 4 : 2);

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

/// The mask that `DropoutRule::keeps` gives for a quad.
template <bool kWhole, DType kType>
__device__ __forceinline__ Kept draw(const DropoutRule& rule, const RandomState& state,
                                     Place<kWhole, kType> at) {
  const auto kept_in = [&](uint64_t group) {
    const Philox random = rule.words(state, group);
    uint32_t bytes = 0;
    unrolled<4>([&](int i) { bytes |= random.word[i] >= rule.threshold ? 1U << 8 * i : 0; });
    return bytes;
  };
  const auto index = rule.first + at.index;
  uint32_t bytes = kept_in(index / 4);
  if (!kWhole && index % 4 != 0)
    bytes = (bytes | uint64_t{kept_in(index / 4 + 1)} << 32) >> 8 * (index % 4);
  return std::bit_cast<Kept>(bytes);
}

/// What an epilogue's dropout multiplies a quad by. Saves the mask that it draws, if asked to.
template <bool kWhole, DType kType>
__device__ __forceinline__ Quad dropout(const Finishing& e, Place<kWhole, kType> at) {
  const Kept kept = draw(e.dropout, *e.random, at);
  if (e.mask) at.store(kept, e.mask);
  return kept.times(static_cast<float>(e.dropout.scale));
}

}  // namespace solder::cuda
