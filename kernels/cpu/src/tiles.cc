#include "tiles.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "maps.h"

namespace solder::cpu {
namespace {

int64_t offset_at(const Digits& digits, int64_t index) {
  int64_t offset = 0;
  for (size_t k = digits.size(); k-- > 1; index /= digits[k].size)
    offset += index % digits[k].size * digits[k].stride;
  return digits.empty() ? 0 : offset + index * digits[0].stride;
}

/// Calls `work(done, offset, stride, count)` for each run of the fastest digit.
template <class Work>
void for_runs(const Stretch& s, Work work) {
  if (s.digits.size() < 2)
    return work(0, offset_at(s.digits, s.first), s.digits.empty() ? 0 : s.digits[0].stride,
                s.count);
  const Digit& fastest = s.digits.back();
  const Digit& next = s.digits.end()[-2];
  // Offsets take divisions to work out, so from one run to the next they are only advanced.
  for (int64_t done = 0; done < s.count;) {
    int64_t within = (s.first + done) % fastest.size;
    int64_t start = offset_at(s.digits, s.first + done - within);
    for (int64_t runs = next.size - (s.first + done) / fastest.size % next.size;
         runs > 0 && done < s.count; --runs, start += next.stride, within = 0) {
      const int64_t count = std::min(fastest.size - within, s.count - done);
      work(done, start + within * fastest.stride, fastest.stride, count);
      done += count;
    }
  }
}

void load_run(const VectorKernels& vector, const void* memory, DType dtype, int64_t offset,
              int64_t stride, int64_t count, float* to) {
  if (dtype == DType::float32) {
    const float* x = static_cast<const float*>(memory) + offset;
    if (stride == 0) return static_cast<void>(std::fill_n(to, count, *x));
    if (stride == 1) return static_cast<void>(std::copy_n(x, count, to));
    for (int64_t i = 0; i < count; ++i) to[i] = x[i * stride];
  } else if (dtype == DType::boolean) {
    const uint8_t* x = static_cast<const uint8_t*>(memory) + offset;
    for (int64_t i = 0; i < count; ++i) to[i] = x[i * stride] != 0 ? 1 : 0;
  } else if (stride == 1) {
    vector.widen(dtype, static_cast<const uint16_t*>(memory) + offset, count, to);
  } else {
    for (int64_t i = 0; i < count; ++i)
      to[i] = static_cast<float>(read_element<double>(memory, dtype, offset + i * stride));
  }
}

template <class T>
T wrapping(T a, T b, auto operation) {
  using Bits = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  return static_cast<T>(operation(static_cast<Bits>(a), static_cast<Bits>(b)));
}

/// Calls `apply(function)`, where that takes two T even if it needs only one.
template <class T, class Apply>
void with_function(Scalar scalar, Apply apply) {
  const auto negated = [](T a) { return wrapping<T>(a, -1, std::multiplies()); };
  switch (scalar) {
    case Scalar::neg: return apply([&](T a, T) { return negated(a); });
    case Scalar::abs: return apply([&](T a, T) { return a < 0 ? negated(a) : a; });
    case Scalar::sign: return apply([](T a, T) -> T { return a < 0 ? -1 : (a > 0 ? 1 : a); });
    case Scalar::relu: return apply([](T a, T) -> T { return a < 0 ? 0 : a; });
    case Scalar::add: return apply([](T a, T b) { return wrapping(a, b, std::plus()); });
    case Scalar::sub: return apply([](T a, T b) { return wrapping(a, b, std::minus()); });
    case Scalar::mul: return apply([](T a, T b) { return wrapping(a, b, std::multiplies()); });
    case Scalar::min: return apply([](T a, T b) { return std::min(a, b); });
    case Scalar::max: return apply([](T a, T b) { return std::max(a, b); });
    case Scalar::tan: return apply([](T a, T) { return std::tan(a); });
    case Scalar::asinh: return apply([](T a, T) { return std::asinh(a); });
    case Scalar::acosh: return apply([](T a, T) { return std::acosh(a); });
    case Scalar::atanh: return apply([](T a, T) { return std::atanh(a); });
    case Scalar::pow: return apply([](T a, T b) { return std::pow(a, b); });
    case Scalar::is_nan: return apply([](T a, T) { return std::isnan(a); });
    case Scalar::logical_not: return apply([](T a, T) { return a == 0; });
    case Scalar::logical_and: return apply([](T a, T b) { return a != 0 && b != 0; });
    case Scalar::logical_or: return apply([](T a, T b) { return a != 0 || b != 0; });
    case Scalar::equal: return apply(std::equal_to<T>());
    case Scalar::unequal: return apply(std::not_equal_to<T>());
    case Scalar::less: return apply(std::less<T>());
    case Scalar::less_or_equal: return apply(std::less_equal<T>());
    case Scalar::greater: return apply(std::greater<T>());
    case Scalar::greater_or_equal: return apply(std::greater_equal<T>());
    default: return apply([](T a, T) { return a; });
  }
}

/// The functions that have no vector code.
template <class From, class To>
void map_plainly(const Tape::Step& step, const Tile* x, int64_t count, To* y) {
  const auto at = [&](size_t k, int64_t i) {
    return static_cast<const From*>(x[k].data)[i * x[k].step];
  };
  if (step.scalar == Scalar::where) {
    for (int64_t i = 0; i < count; ++i)
      y[i] = static_cast<To>(at(x[0].floats()[i * x[0].step] != 0 ? 1 : 2, i));
    return;
  }
  const size_t second = step.operands.size() - 1;
  with_function<From>(step.scalar, [&](auto f) {
    for (int64_t i = 0; i < count; ++i) y[i] = static_cast<To>(f(at(0, i), at(second, i)));
  });
}

/// Returns false unless it is an ordering or a Where.
bool choose_in_vectors(const VectorKernels& vector, Scalar scalar, const Tile* x, int64_t count,
                       float* y) {
  const auto operand = [&](size_t k) { return Repeated{x[k].floats(), x[k].step}; };
  const bool or_equal = scalar == Scalar::less_or_equal || scalar == Scalar::greater_or_equal;
  if (scalar == Scalar::where) {
    vector.select(operand(0), operand(1), operand(2), count, y);
  } else if (scalar == Scalar::less || scalar == Scalar::less_or_equal) {
    vector.less(operand(0), operand(1), or_equal, count, y);
  } else if (scalar == Scalar::greater || scalar == Scalar::greater_or_equal) {
    vector.less(operand(1), operand(0), or_equal, count, y);
  } else {
    return false;
  }
  return true;
}

void round_tile(const VectorKernels& vector, DType dtype, int64_t count, void* tile) {
  auto* floats = static_cast<float*>(tile);
  if (dtype == DType::boolean) {
    for (float& x : std::span(floats, count)) x = x != 0 ? 1 : 0;
  } else if (is_half(dtype)) {
    std::array<uint16_t, 256> halves;
    for (int64_t done = 0; done < count; done += halves.size()) {
      const int64_t some = std::min<int64_t>(halves.size(), count - done);
      vector.narrow(dtype, floats + done, some, halves.data());
      vector.widen(dtype, halves.data(), some, floats + done);
    }
  } else if (is_integral(dtype) && dtype != DType::int64) {
    for (int64_t& x : std::span(static_cast<int64_t*>(tile), count)) {
      uint64_t held = 0;
      write_element(&held, dtype, 0, x);
      x = read_element<int64_t>(&held, dtype, 0);
    }
  }
}

}  // namespace

std::optional<int64_t> start_of_run(const Stretch& s) {
  if (!s.digits.empty()) {
    const Digit& fastest = s.digits.back();
    if ((fastest.stride != 0 && fastest.stride != 1) ||
        (s.digits.size() > 1 && s.first % fastest.size + s.count > fastest.size))
      return std::nullopt;
  }
  return offset_at(s.digits, s.first);
}

Tile load_tile(const VectorKernels& vector, const void* memory, DType dtype, const Stretch& from,
               void* room) {
  const std::optional<int64_t> start = start_of_run(from);
  const int64_t step = start && (from.digits.empty() || from.digits.back().stride == 0) ? 0 : 1;
  if (start && dtype == DType::float32) return {static_cast<const float*>(memory) + *start, step};
  if (start && dtype == DType::int64) return {static_cast<const int64_t*>(memory) + *start, step};
  for_runs({from.digits, from.first, step == 0 ? 1 : from.count},
           [&](int64_t done, int64_t offset, int64_t stride, int64_t count) {
             if (!is_held_as_integer(dtype))
               return load_run(vector, memory, dtype, offset, stride, count,
                               static_cast<float*>(room) + done);
             for (int64_t i = 0; i < count; ++i)
               static_cast<int64_t*>(room)[done + i] =
                   read_element<int64_t>(memory, dtype, offset + i * stride);
           });
  return {room, step};
}

Tile position_tile(int64_t offset, const Stretch& stretch, void* room) {
  for_runs(stretch, [&](int64_t done, int64_t first, int64_t stride, int64_t count) {
    for (int64_t i = 0; i < count; ++i)
      static_cast<int64_t*>(room)[done + i] = offset + first + i * stride;
  });
  return {room, 1};
}

void store_tile(const VectorKernels& vector, Tile tile, DType dtype, const Stretch& to,
                void* memory) {
  for_runs(to, [&](int64_t done, int64_t offset, int64_t stride, int64_t count) {
    const float* x = tile.floats() + done * tile.step;
    const bool is_dense = stride == 1 && tile.step == 1;
    if (dtype == DType::float32) {
      float* y = static_cast<float*>(memory) + offset;
      if (is_dense) return static_cast<void>(x == y ? y : std::copy_n(x, count, y));
      for (int64_t i = 0; i < count; ++i) y[i * stride] = x[i * tile.step];
    } else if (is_half(dtype) && is_dense) {
      vector.narrow(dtype, x, count, static_cast<uint16_t*>(memory) + offset);
    } else if (is_held_as_integer(dtype)) {
      for (int64_t i = 0; i < count; ++i)
        write_element(memory, dtype, offset + i * stride, tile.integers()[(done + i) * tile.step]);
    } else {
      for (int64_t i = 0; i < count; ++i)
        write_element<double>(memory, dtype, offset + i * stride, x[i * tile.step]);
    }
  });
}

Tile map_tile(const VectorKernels& vector, const Tape& tape, const Tape::Step& step, const Tile* x,
              int64_t count, void* room) {
  const bool varies = std::ranges::any_of(std::span(x, step.operands.size()), &Tile::step);
  if (!varies) count = 1;
  auto* floats = static_cast<float*>(room);
  const DType from = tape.steps[step.operands.back()].dtype;
  if (step.scalar == Scalar::copy && step.dtype == DType::float32 && !is_held_as_integer(from)) {
    std::copy_n(x[0].floats(), count, floats);
  } else if (is_held_as_integer(from) && is_held_as_integer(step.dtype)) {
    map_plainly<int64_t>(step, x, count, static_cast<int64_t*>(room));
  } else if (is_held_as_integer(from)) {
    map_plainly<int64_t>(step, x, count, floats);
  } else if (is_held_as_integer(step.dtype)) {
    map_plainly<float>(step, x, count, static_cast<int64_t*>(room));
  } else if (const std::optional<Unary> unary = unary_for(step.scalar)) {
    vector.unary(*unary, x[0].floats(), count, floats);
  } else if (const std::optional<Binary> binary = binary_for(step.scalar)) {
    vector.binary(*binary, x[0].floats(), varies ? x[0].step : 1, x[1].floats(), x[1].step, count,
                  floats);
  } else if (!choose_in_vectors(vector, step.scalar, x, count, floats)) {
    map_plainly<float>(step, x, count, floats);
  }
  if (step.scalar == Scalar::copy || step.dtype != DType::boolean)
    round_tile(vector, step.dtype, count, room);
  return {room, varies ? 1 : 0};
}

}  // namespace solder::cpu
