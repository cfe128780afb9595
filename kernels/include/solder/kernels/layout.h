#pragma once

#include <optional>
#include <vector>

#include "solder/kernels/kernel.h"

// Where a node's elements lie in memory, worked out once for every device. Strides count elements.

namespace solder {

Ints dense_strides(const Ints& sizes);
/// The strides with which a dense tensor is read as one of the larger sizes `to`.
Ints broadcast_strides(const Ints& sizes, const Ints& to);
/// The offset of the element that comes `index`th in row-major order.
int64_t offset_of(int64_t index, const Ints& sizes, const Ints& strides);

/// Whether its elements lie end to end, in row-major order.
bool is_dense(const View& view, const Ints& sizes);

/// `index`, counted from the front. Throws if it is out of range.
int64_t checked_index(int64_t index, int64_t size);

/// A nest of loops, with a stride in each for each operand.
struct Loops {
  Ints sizes;
  std::vector<Ints> strides;

  /// The same walk in as few loops as possible, and at least one.
  Loops merged() const;
};

/// The walk over an element-wise node's output, with strides for its inputs.
Loops broadcast_loops(const KernelContext& context);

/// An input of an element-wise node, with its strides over that node's output.
struct MapOperand {
  Buffer<const float> buffer;
  Ints strides;

  DType dtype() const { return buffer.dtype(); }
};
/// It is read where it lies, if that is on such a boundary, and along the output's last axis its
/// elements are adjacent or all one. With `narrowest`, it is `context.narrowest(slot)`.
MapOperand map_operand(KernelContext& context, size_t slot, int64_t alignment, bool narrowest);

/// A tensor seen as [outer, length, inner].
struct AxisSplit {
  int64_t outer = 1;
  int64_t length = 1;
  int64_t inner = 1;

  /// Of element `i` along the axis, in one of the outer·inner lines.
  int64_t offset(int64_t line, int64_t i) const {
    return (line / inner * length + i) * inner + line % inner;
  }

  /// `length` spans axes `first` up to `last`.
  static AxisSplit of(const Ints& sizes, int64_t first, int64_t last);
  /// `length` is one axis, which may count from the end.
  static AxisSplit of(const Ints& sizes, int64_t axis);
};

/// The input of a reduction, if the reduced axes are adjacent.
std::optional<AxisSplit> reduction_split(const KernelContext& context);

/// The input of a CumSum or CumProd.
AxisSplit running_split(const KernelContext& context);

/// The input of a layer norm whose operands start at slot `first`, if scale and shift span
/// exactly the normalized axes.
std::optional<AxisSplit> norm_split(const KernelContext& context, size_t first = 0);

/// Elements that go from an input to an output. Operand 0 of the loops is the source.
struct Move {
  size_t input = 0;
  size_t output = 0;
  int64_t from = 0;
  int64_t to = 0;
  Loops loops;
  int64_t skew = 0;  ///< How many elements past an aligned address the source begins.
};

/// The ops that are nothing but moves.
inline constexpr const char* kMoveOps[] = {"Concat", "Expand", "Slice", "Split", "Transpose"};
std::vector<Move> moves_of(const KernelContext& context);
Move slice_move(const Signature& slice);

/// Products of matrices, [m,k] by [k,n], with a dense result. In a batch, the loops find each pair.
struct Product {
  int64_t m = 1;
  int64_t n = 1;
  int64_t k = 1;
  bool a_transposed = false;  ///< Stored [k,m].
  bool b_transposed = false;  ///< Stored [n,k].
  Loops batch = {{}, {{}, {}}};
  int64_t a_pitch = 0,
          b_pitch = 0;       ///< From one stored row to the next, or 0 if they lie end to end.
  bool b_in_panels = false;  ///< As a `FromPanels` node takes it.

  int64_t a_row_stride() const { return a_pitch != 0 ? a_pitch : (a_transposed ? m : k); }
  int64_t b_row_stride() const { return b_pitch != 0 ? b_pitch : (b_transposed ? k : n); }
  double flops() const;

  /// Empty unless the rows or the columns of each operand are dense and do not overlap.
  static std::optional<Product> of_matmul(Loops a, Loops b);
  static Product of_matmul(const Ints& a, const Ints& b);
};

}  // namespace solder
