// Four floats at a time: a thread's unit of work, and one access, of 16 bytes in float32.
#pragma once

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

struct alignas(8) Halves {
  uint16_t lane[4];
};

/// A quad of a mask: one byte for each lane, 1 where the element is kept.
struct alignas(4) Kept {
  uint8_t lane[4];

  __device__ __forceinline__ Quad times(float scale) const {
    return Quad::of([&](int i) { return lane[i] ? scale : 0.0F; });
  }
};

/// A quad's place in a matrix. Unless it is whole, it may be short or off a 16-byte boundary.
template <bool kWhole>
struct Place {
  int64_t index;  ///< Of its first element.
  int64_t column;
  int count = 4;

  /// The same columns, in a matrix of one row.
  __device__ __forceinline__ Place in_row() const { return {column, column, count}; }
  __device__ __forceinline__ bool has(int lane) const { return kWhole || lane < count; }
  __device__ __forceinline__ Quad within(Quad x, float beyond = 0) const {
    return Quad::of([&](int i) { return has(i) ? x[i] : beyond; });
  }

  /// Lanes beyond the end are 0.
  __device__ __forceinline__ Quad load(const float* array) const { return read<Quad>(array); }
  __device__ __forceinline__ Kept load(const uint8_t* array) const { return read<Kept>(array); }
  __device__ __forceinline__ Quad load(Source x) const {
    if (x.dtype == DType::float32) return load(static_cast<const float*>(x.data));
    const auto halves = read<Halves>(static_cast<const uint16_t*>(x.data));
    return Quad::of([&](int i) { return widen(x.dtype, halves.lane[i]); });
  }
  __device__ __forceinline__ void store(Quad x, Target y) const {
    if (y.dtype == DType::float32) return store(x, static_cast<float*>(y.data));
    Halves halves;
    for (int i = 0; i < 4; ++i) halves.lane[i] = narrow(y.dtype, x[i]);
    store(halves, static_cast<uint16_t*>(y.data));
  }
  template <class Four, class T>
  __device__ __forceinline__ void store(Four four, T* array) const {
    if constexpr (kWhole) {
      *reinterpret_cast<Four*>(array + index) = four;
    } else {
      for (int i = 0; i < 4; ++i) {
        if (i < count) array[index + i] = four.lane[i];
      }
    }
  }

 private:
  template <class Four, class T>
  __device__ __forceinline__ Four read(const T* array) const {
    if constexpr (kWhole) return *reinterpret_cast<const Four*>(array + index);
    Four four{};
    for (int i = 0; i < 4; ++i) {
      if (i < count) four.lane[i] = array[index + i];
    }
    return four;
  }
};

/// Calls `body(place)` for the quad at `column` of the row that starts at `first`.
template <class Body>
__device__ __forceinline__ void at_quad(int64_t first, int64_t column, int64_t columns, Body body) {
  if (first % 4 == 0 && column + 4 <= columns) {
    body(Place<true>{first + column, column});
  } else {
    body(Place<false>{first + column, column,
                      static_cast<int>(std::min<int64_t>(4, columns - column))});
  }
}

constexpr int64_t quads_in(int64_t columns) { return ceil_div(columns, 4); }

/// Shares the quads of an array among the grid's threads.
template <class Body>
__device__ __forceinline__ void for_quads(int64_t count, Body body) {
  for_items(quads_in(count), [&](int64_t i) { at_quad(0, 4 * i, count, body); });
}

/// The mask that `DropoutRule::keeps` gives for a quad.
template <bool kWhole>
__device__ __forceinline__ Kept draw(const DropoutRule& rule, const RandomState& state,
                                     Place<kWhole> at) {
  const auto bits_of_group = [&](uint64_t group) {
    const Philox random = rule.words(state, group);
    unsigned bits = 0;
    for (int i = 0; i < 4; ++i) bits |= (random.word[i] >= rule.threshold ? 1U : 0U) << i;
    return bits;
  };
  const auto index = static_cast<uint64_t>(at.index);
  unsigned bits = bits_of_group(index / 4);
  if (!kWhole && index % 4 != 0) bits = (bits | bits_of_group(index / 4 + 1) << 4) >> index % 4;
  Kept kept;
  for (int i = 0; i < 4; ++i) kept.lane[i] = bits >> i & 1;
  return kept;
}

/// What an epilogue's dropout multiplies a quad by. Saves the mask that it draws, if asked to.
template <bool kWhole>
__device__ __forceinline__ Quad dropout(const Finishing& e, Place<kWhole> at) {
  const Kept kept = e.random ? draw(e.dropout, *e.random, at) : at.load(e.saved_mask);
  if (e.mask) at.store(kept, e.mask);
  return kept.times(static_cast<float>(e.dropout.scale));
}

}  // namespace solder::cuda
