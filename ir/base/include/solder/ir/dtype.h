#pragma once

#include <cstdint>
#include <string>

namespace solder {

/// Element types, numbered as in ONNX. small_types.h has the narrow ones that only casts take.
enum class DType : uint8_t {
  undefined = 0,
  float32 = 1,
  uint8 = 2,
  int8 = 3,
  uint16 = 4,
  int16 = 5,
  int32 = 6,
  int64 = 7,
  string = 8,
  boolean = 9,
  float16 = 10,
  float64 = 11,
  uint32 = 12,
  uint64 = 13,
  bfloat16 = 16,
  float8e4m3 = 17,
  float8e5m2 = 19,
};

/// The name in ONNX's text syntax.
std::string to_string(DType dtype);
/// The width of an element, or 0 where it has none.
int bits(DType dtype);
/// float16, bfloat16, float32 or float64.
bool is_float(DType dtype);
/// An integer of 8 to 64 bits, or bool.
bool is_integral(DType dtype);
inline bool is_numeric(DType dtype) { return is_float(dtype) || is_integral(dtype); }
constexpr bool is_half(DType dtype) { return dtype == DType::float16 || dtype == DType::bfloat16; }
/// These are not numeric: only casts take them.
inline bool is_float8(DType dtype) {
  return dtype == DType::float8e4m3 || dtype == DType::float8e5m2;
}
/// The largest finite value of a floating-point type, float8 included.
double largest(DType dtype);

}  // namespace solder
