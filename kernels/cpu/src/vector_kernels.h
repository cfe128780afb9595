#pragma once

#include <cstdint>
#include <span>

#include "solder/ir/dtype.h"
#include "solder/kernels/adamw.h"
#include "solder/kernels/epilogue.h"

// The single-threaded inner loops, compiled once for each instruction set.

namespace solder::cpu {

/// A piece of one row of a matrix.
struct Segment {
  int64_t index = 0;  ///< Of its first element, in the whole matrix.
  int64_t column = 0;
  int64_t count = 0;
};

/// Up to `kStripRows` rows of a product: c (+)= a · b, where b is packed.
struct Strip {
  const float* a;
  int64_t a_row_stride;
  int64_t a_depth_stride;
  const float* b;
  float* c;
  int64_t c_row_stride;
  int64_t rows, columns, depth;
  bool accumulate;

  /// What to prefetch: the next strip of a, and matrices laid out like c, which may be null.
  const float* next_a;
  const float* needed[2];
  /// Panels like those of `b`. Each tile prefetches `next_b_step` bytes of one for each 4 of depth.
  const char* next_b;
  int64_t next_b_step;
  const float* bias;        ///< May be null. Added to each row, unless `accumulate`.
  int64_t b_depth = depth;  ///< Of the panels, if `b` starts part of the way down them.
};
inline constexpr int64_t kStripRows = 6;

/// c = a · b, for so few rows that reading b is all the cost. It is read where it lies, and a
/// 16-bit one widens in registers.
struct FewRows {
  const float* a;
  int64_t a_stride;
  const void* b;
  DType dtype;
  bool is_transposed;  ///< Then each column of b is dense.
  int64_t b_stride;
  int64_t panel_stride;  ///< From one panel's width of columns to the next, if not transposed.
  float* c;
  int64_t c_stride;
  int64_t rows, columns, depth;
};

struct NormRow {
  const float* x;
  const float* scale;
  int64_t count;
  float epsilon;
  bool centres;
};

// clang-format off
enum class Unary : uint8_t {
  neg, abs, sqrt, reciprocal, relu, floor, ceil, round,
  exp, log, tanh, sigmoid, erf, sin, cos, sinh, cosh, asin, acos, atan,
};
// clang-format on
enum class Binary : uint8_t { add, sub, mul, div, min, max };

inline constexpr int64_t kStencilOverrun = 64;

struct WithScalar {
  Binary op;
  float right;
};

/// y[i] = first + Σ weights[t] · x[offsets[t] + i], or with null weights the greatest of those x.
struct Stencil {
  const int64_t* offsets;
  const float* weights;
  int64_t taps;
  float first;
};

/// Place p gives `inner` elements. Each is Σ weights[t] · x[offsets[t] + i], for the t from
/// starts[p] up to starts[p + 1], or with null weights the greatest of those x.
struct Line {
  const int64_t *starts, *offsets;
  const float* weights;
  int64_t places, inner;
};

/// Up to `kStripRows` places of a convolution's result, for some of its filters.
struct Patch {
  const float*
      x[kStripRows];  ///< Where each place's window starts. Those beyond `rows` are read too.
  /// A window is some runs of `depth` elements, which start so far into it. With a depth of 0 it is
  /// depthwise: each run is one tap, and the weights are a row for each.
  std::span<const int64_t> runs;
  int64_t depth;
  const float* w;  ///< Packed.
  int64_t panel_stride;
  float* y;
  int64_t rows, columns, y_stride;
  bool accumulates;              ///< It adds to `y`, in place of the bias.
  const float *bias, *residual;  ///< May be null. The second is laid out like `y`.
  float least, most;             ///< NaN stays.
  /// Weights and windows to prefetch, so many bytes for each step of depth.
  const char *next_w, *next_x;
  int64_t next_w_step, next_x_step;
};

/// An operand whose step is 1, or 0 to repeat its first element.
struct Repeated {
  const float* x;
  int64_t step;
};

/// A matrix whose rows lie end to end.
struct Rows {
  const float* x;
  int64_t count, columns;
};

struct Span {
  float least = 0, most = 0;
};

/// code = x / scale + zero, rounded and kept among the 256 from `lowest` up. NaN becomes the
/// lowest.
struct Quantizer {
  float scale = 1;
  int32_t zero = 0;
  int32_t lowest = 0;
};

/// What each sum of a row becomes: sum + offsets[j] - row_sum · zeros[j]. With `scales`, that is
/// then a float32, times scales[j].
struct IntegerRow {
  const int32_t* offsets;
  const int32_t* zeros;  ///< May be null.
  int32_t row_sum;
  const float* scales;  ///< May be null.
};

struct VectorKernels {
  const char* name;
  /// Packed matrices are stored as panels of this many columns, each row by row.
  int64_t panel_width;

  /// Packs [depth, columns], stored with that row stride or, if transposed, column stride.
  void (*pack_panels)(const float* b, int64_t stride, bool transposed, int64_t depth,
                      int64_t columns, float* packed);
  /// The same, from float16 or bfloat16.
  void (*pack_half_panels)(DType dtype, const uint16_t* b, int64_t stride, bool transposed,
                           int64_t depth, int64_t columns, float* packed);
  /// Packs `rows` columns of a [depth, stride] matrix as strips that lie `strip_stride` apart.
  void (*pack_strips)(const float* a, int64_t stride, int64_t depth, int64_t rows, float* packed,
                      int64_t strip_stride);
  /// to[j][i] = from[i][j], for `rows` values of i and `columns` of j.
  void (*transpose)(const float* from, int64_t from_stride, int64_t rows, int64_t columns,
                    float* to, int64_t to_stride);
  void (*multiply)(const Strip& strip);
  void (*multiply_few)(const FewRows& product);
  void (*convolve)(const Patch& patch);
  /// `from` and `to` point at the segment, and may be equal.
  void (*finish)(const Epilogue& epilogue, const Segment& segment, const float* from, float* to);

  /// Multiplies `active` and, unless it is null, `slope` by the gate. `gate_slope`, which may be
  /// the gate, then receives `active` as it was.
  void (*apply_gate)(const float* gate, int64_t count, float* active, float* slope,
                     float* gate_slope);

  void (*layer_norm)(const NormRow& row, const float* shift, float* y);
  /// Adds to `dscale` and `dshift`. `addend`, which may be null, is scaled and added to `dx`.
  void (*layer_norm_grad)(const NormRow& row, const float* dy, const float* addend,
                          float addend_scale, float* dx, float* dscale, float* dshift);
  void (*softmax)(const float* x, int64_t count, float* y);
  /// d = y · (d - Σ d·y).
  void (*softmax_grad)(const float* y, int64_t count, float* d);
  double (*sum)(const float* x, int64_t count);
  /// NaN if there is one.
  float (*greatest)(const float* x, int64_t count);
  /// The greatest is NaN if there is one.
  void (*filter)(const Line& line, const float* x, float* y);
  void (*add_rows)(const Rows& rows, float* totals);
  /// Merges them into the columns' means, and squared distances from those, of `seen` earlier rows.
  void (*merge_moments)(const Rows& rows, int64_t seen, float* means, float* squares);

  void (*unary)(Unary op, const float* x, int64_t count, float* y);
  /// An operand's step is 1, or 0 to repeat its first element.
  void (*binary)(Binary op, const float* a, int64_t a_step, const float* b, int64_t b_step,
                 int64_t count, float* y);
  /// 1 where a < b, or with `or_equal` a ≤ b, and else 0.
  void (*less)(const Repeated& a, const Repeated& b, bool or_equal, int64_t count, float* y);
  /// `yes` where `test` is not 0.
  void (*select)(const Repeated& test, const Repeated& yes, const Repeated& no, int64_t count,
                 float* y);
  /// Several steps, with the values kept in registers between them.
  void (*with_scalars)(std::span<const WithScalar> steps, const float* x, int64_t count, float* y);
  /// It may read up to `kStencilOverrun` elements beyond those that it needs.
  void (*stencil)(const Stencil& stencil, const float* x, int64_t count, float* y);
  /// y[i] = x[i·step].
  void (*pick)(const float* x, int64_t step, int64_t count, float* y);
  /// dx = dy · activation'(x).
  void (*activation_grad)(Activation activation, const float* dy, const float* x, int64_t count,
                          float* dx);
  void (*sgd)(const float* w, const float* g, float rate, int64_t count, float* next);
  /// `state` and `next` hold w, m and v.
  void (*adamw)(const AdamWStep& step, const float* g, const float* const* state, int64_t count,
                float* const* next);

  void (*widen)(DType dtype, const uint16_t* x, int64_t count, float* y);
  void (*narrow)(DType dtype, const float* x, int64_t count, uint16_t* y);
  /// The largest magnitude, or NaN if there is one.
  float (*amax)(const float* x, int64_t count);
  /// y = x·scale, rounded to a float8 type, times `inverse`.
  void (*round_to_float8)(DType dtype, const float* x, float scale, float inverse, int64_t count,
                          float* y);

  /// The least and the greatest of 0 and the elements. Both are NaN if one is.
  Span (*span_with_zero)(const float* x, int64_t count);
  void (*quantize)(const Quantizer& how, const float* x, int64_t count, uint8_t* y);
  void (*settle_sums)(const IntegerRow& row, int64_t count, int32_t* sums);

  /// Does nothing but independent multiply-adds, and returns the number of operations.
  double (*burn)(int64_t rounds);

  /// Panels from a b of any type, which starts `offset` elements in.
  void pack(DType dtype, const void* b, int64_t offset, int64_t stride, bool transposed,
            int64_t depth, int64_t columns, float* packed) const {
    if (is_half(dtype)) {
      pack_half_panels(dtype, static_cast<const uint16_t*>(b) + offset, stride, transposed, depth,
                       columns, packed);
    } else {
      pack_panels(static_cast<const float*>(b) + offset, stride, transposed, depth, columns,
                  packed);
    }
  }
  void accumulate(const float* x, int64_t count, float* totals) const {
    binary(Binary::add, totals, 1, x, 1, count, totals);
  }
};

/// Those that this machine runs, best first.
std::span<const VectorKernels> vector_kernels();

}  // namespace solder::cpu
