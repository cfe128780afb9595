#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <type_traits>
#include <vector>

#include "solder/ir/dtype.h"
#include "solder/ir/scalar.h"
#include "solder/ir/scale_rule.h"
#include "solder/kernels/launch.h"
#include "solder/kernels/random.h"

// The GPU kernels, each as the struct that is its one argument and a `launch` that queues it.
// Pointers are to device memory. Arrays are dense and start on a 16-byte boundary.

namespace solder::cuda {

/// Throws an `Error` that names `call`, unless it succeeded.
void check(cudaError_t status, const char* call);

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Stream {
  cudaStream_t handle = nullptr;
  int multiprocessors = 0;
  std::vector<Launch>* listing = nullptr;  ///< If not null, work is listed there and not done.
};

/// An array whose element type is known only at run time. Outside any_type.cu it is float32,
/// float16 or bfloat16, and kernels compute in float32.
struct Source {
  const void* data = nullptr;
  DType dtype = DType::undefined;

  constexpr explicit operator bool() const { return data != nullptr; }
};
struct Target {
  void* data = nullptr;
  DType dtype = DType::undefined;

  constexpr explicit operator bool() const { return data != nullptr; }
  // NOLINTNEXTLINE(google-explicit-constructor)
  constexpr operator Source() const { return {data, dtype}; }
};

/// A nest of loops, with a stride in each for each operand.
template <int kOperands>
struct Walk {
  static constexpr int kMaxRank = 8;
  int rank = 0;
  int64_t count = 1;
  int64_t sizes[kMaxRank] = {};
  int64_t strides[kOperands][kMaxRank] = {};
};

/// The first bad operand that a kernel met since the host last looked.
struct Fault {
  enum class Kind : uint8_t { index, division };
  unsigned site = 0;  ///< 0 while there is none.
  Kind kind = Kind::index;
  int64_t index = 0;
  int64_t size = 0;
};
struct FaultSite {
  Fault* fault = nullptr;
  unsigned id = 0;
};

struct Indices {
  const void* data = nullptr;
  bool is_int64 = true;
  FaultSite site;
};

// pointwise.cu

/// y = op(x...), for an op whose result has the type of its operands. `rows` finds each row of the
/// operands. Absent operands are null.
struct Map {
  Scalar op;
  Source x[3];
  bool repeats[3];  ///< The operand has one element for the whole row.
  Target y;
  Walk<3> rows;
  int64_t columns;
};
void launch(Stream stream, const Map& args);

// sums.cu

/// Sums the middle axis of [outer, length, inner], and divides.
struct Sum {
  Source x;
  Target y;
  float* scratch;  ///< With none, one launch does it all, which suits a short axis.
  int64_t outer, length, inner;
  float divisor = 1;

  /// Enough elements for `scratch`.
  static int64_t scratch_for(Stream stream, int64_t outer, int64_t length, int64_t inner);
};
void launch(Stream stream, const Sum& args);

/// The lines that the blocks of a generated kernel left, to be added in their order and divided.
struct LineSum {
  enum class Rule : uint8_t {
    add,
    max,      ///< Of terms that are not negative.
    moments,  ///< A block left three lines: counts, means and squared distances. `y` has two.
  };

  const float* lines = nullptr;
  Target y;
  int64_t count = 0, width = 0;
  float divisor = 1;
  Rule rule = Rule::add;

  constexpr int64_t floats() const { return count * width * (rule == Rule::moments ? 3 : 1); }
};
struct AddLines {
  static constexpr int kMostSums = 64;
  LineSum sums[kMostSums];
  int count = 0;
};
void launch(Stream stream, const AddLines& args);

// moves.cu

/// Operand 0 of the walk is the source. Strides count units of 1, 2, 4, 8 or 16 bytes.
struct Copy {
  const void* x;
  void* y;
  int unit;
  Walk<2> walk;
};
void launch(Stream stream, const Copy& args);

/// y[i] = x[the walk's offset 0 + Σ index[the walk's offset 1 + d] · strides[d]], in such units.
struct Gather {
  const void* x;
  void* y;
  int unit;
  Walk<2> walk;
  Indices indices;
  int depth;
  int64_t sizes[Walk<2>::kMaxRank];
  int64_t strides[Walk<2>::kMaxRank];
};
void launch(Stream stream, const Gather& args);

/// Sums the rows of dy[outer, picks, inner] into the rows of dx[outer, length, inner] that they
/// were picked from, in order. Rows that were not picked are not written.
struct GatherGrad {
  const float* dy;
  float* dx;
  Indices indices;
  int64_t outer, picks, length, inner;
};
void launch(Stream stream, const GatherGrad& args);

// float8.cu

/// Copies the codes x[rows, columns], or their transpose, and pads both sizes with zeros.
struct PadCodes {
  /// What FP8 products need their sizes to be multiples of.
  static constexpr int64_t kMultiple = 16;
  static constexpr int64_t padded(int64_t size) { return ceil_div(size, kMultiple) * kMultiple; }

  const uint8_t* x;
  uint8_t* y;
  int64_t rows, columns;
  bool transposes;
};
void launch(Stream stream, const PadCodes& args);

struct Rescale {
  ScaleRule rule;
  const float *state, *amax;
  float *inverse, *next_state;
};
void launch(Stream stream, const Rescale& args);

// any_type.cu: one element at a time, in float64 if any input is floating-point, else in int64.

struct AnyMap {
  Scalar op;
  Source x[3];
  Target y;
  Walk<3> walk;
  FaultSite site;
};
void launch(Stream stream, const AnyMap& args);

/// `op` is add, mul, min or max. Each result is left in `parts`, which a second launch combines.
struct AnyReduce {
  Scalar op;
  Source x;
  Target y;
  Walk<1> kept, reduced;
  int64_t divisor = 1, parts = 1;

  /// Enough to fill the GPU, if each part still has real work.
  static int64_t parts_for(Stream stream, int64_t kept, int64_t reduced);
};
void launch(Stream stream, const AnyReduce& args);

/// Running sums or products along the middle axis of [outer, length, inner].
struct AnyScan {
  Scalar op;
  Source x;
  Target y;
  bool exclusive, reverse;
  int64_t outer, length, inner;
};
void launch(Stream stream, const AnyScan& args);

/// y = op(update, y) at each indexed place. `lines` walks the other axes, in `y` and in the
/// updates. One thread takes a whole line, in order.
struct AnyScatter {
  Scalar op;
  Source updates;
  Target y;
  Indices indices;
  Walk<2> lines;
  int64_t picks, pick_stride, size, stride;
};
void launch(Stream stream, const AnyScatter& args);

}  // namespace solder::cuda
