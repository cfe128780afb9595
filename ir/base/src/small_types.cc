#include "solder/ir/small_types.h"

#include <algorithm>
#include <cmath>

#include "solder/ir/error.h"

namespace solder {
namespace {

constexpr DType kFloat8E4m3Fnuz{18}, kFloat8E5m2Fnuz{20}, kUint4{21}, kInt4{22}, kFloat4E2m1{23},
    kFloat8E8m0{24}, kUint2{25}, kInt2{26};

/// A sign, an exponent and a fraction.
struct SignedFloat {
  static constexpr int kNone = -1;

  int sign = 0x80;
  int fraction_bits = 0, bias = 0, last_finite = 0;
  int nan = kNone;  // It may be the code of -0.
  int infinity = kNone;

  static SignedFloat of(DType dtype) {
    if (dtype == DType::float8e4m3)
      return {.fraction_bits = 3, .bias = 7, .last_finite = 0x7e, .nan = 0x7f};
    if (dtype == kFloat8E4m3Fnuz)
      return {.fraction_bits = 3, .bias = 8, .last_finite = 0x7f, .nan = 0x80};
    if (dtype == DType::float8e5m2)
      return {.fraction_bits = 2, .bias = 15, .last_finite = 0x7b, .nan = 0x7f, .infinity = 0x7c};
    if (dtype == kFloat8E5m2Fnuz)
      return {.fraction_bits = 2, .bias = 16, .last_finite = 0x7f, .nan = 0x80};
    if (dtype == kFloat4E2m1) return {.sign = 8, .fraction_bits = 1, .bias = 1, .last_finite = 7};
    fail("cannot compute with {} elements", dtype);
  }

  double widen(int code) const {
    const int size = code & ~sign;
    const int exponent = std::max(size >> fraction_bits, 1);
    double value =
        std::ldexp(size - ((exponent - 1) << fraction_bits), exponent - bias - fraction_bits);
    if (size > last_finite || code == nan) value = size == infinity ? HUGE_VAL : std::nan("");
    return (code & sign) != 0 ? -value : value;
  }

  int narrow(double value, bool saturates) const {
    if (std::isnan(value)) return nan != kNone ? nan : sign;
    const double size = std::min(std::abs(value), 2 * widen(last_finite));
    const int exponent = size == 0 ? 1 : std::max(std::ilogb(size) + bias, 1);
    int code = ((exponent - 1) << fraction_bits) +
               static_cast<int>(std::nearbyint(std::ldexp(size, bias + fraction_bits - exponent)));
    if (code > last_finite) {
      const int beyond = infinity != kNone ? infinity : nan;
      code = saturates || beyond == kNone ? last_finite : beyond;
    }
    const bool is_negative = std::signbit(value) && (code != 0 || nan != sign);
    return is_negative ? code | sign : code;
  }
};

constexpr int kPowerBias = 127, kNoPower = 255;

int narrow_to_power(double value, SmallRounding rounding) {
  if (std::isnan(value)) return kNoPower;
  const double size = std::clamp(std::abs(value), 0x1p-127, 0x1p127);
  if (size != std::abs(value) && !rounding.saturates) return kNoPower;
  const int exponent = std::ilogb(size);
  const double fraction = std::ldexp(size, -exponent);
  const bool rises = rounding.toward == SmallRounding::Toward::nearest
                         ? fraction >= 1.5
                         : rounding.toward == SmallRounding::Toward::up && fraction > 1;
  return exponent + kPowerBias + (rises ? 1 : 0);
}

int code_of(DType dtype, double value, SmallRounding rounding) {
  if (is_small_integer(dtype))
    return std::isfinite(value) ? static_cast<int>(std::fmod(std::nearbyint(value), 256)) : 0;
  return dtype == kFloat8E8m0 ? narrow_to_power(value, rounding)
                              : SignedFloat::of(dtype).narrow(value, rounding.saturates);
}

}  // namespace

bool is_small_float(DType dtype) {
  return is_float8(dtype) || dtype == kFloat8E4m3Fnuz || dtype == kFloat8E5m2Fnuz ||
         dtype == kFloat4E2m1 || dtype == kFloat8E8m0;
}

bool is_small_integer(DType dtype) {
  return dtype == kUint4 || dtype == kInt4 || dtype == kUint2 || dtype == kInt2;
}

double read_small(const void* data, DType dtype, int64_t index) {
  if (!is_small(dtype)) fail("cannot compute with {} elements", dtype);
  const int width = bits(dtype), count = 1 << width;
  const int byte = static_cast<const uint8_t*>(data)[index * width / 8];
  const int code = (byte >> (index * width % 8)) & (count - 1);
  if (dtype == kInt4 || dtype == kInt2) return code < count / 2 ? code : code - count;
  if (dtype == kUint4 || dtype == kUint2) return code;
  if (dtype == kFloat8E8m0)
    return code == kNoPower ? std::nan("") : std::ldexp(1, code - kPowerBias);
  return SignedFloat::of(dtype).widen(code);
}

void write_small(void* data, DType dtype, int64_t index, double value, SmallRounding rounding) {
  const auto code = static_cast<unsigned>(code_of(dtype, value, rounding));
  const int width = bits(dtype);
  const int64_t shift = index * width % 8;
  const unsigned mask = ((1U << width) - 1) << shift;
  uint8_t& byte = static_cast<uint8_t*>(data)[index * width / 8];
  byte = static_cast<uint8_t>((byte & ~mask) | ((code << shift) & mask));
}

}  // namespace solder
