#pragma once

#include "panels.h"

namespace solder::cpu {

/// c[m,n] = epilogue(a[m,k] · b[k,n]) for matrices, or for a batch of them whose a is not
/// transposed. A 16-bit b stays so in memory, and widens as each run packs it.
///
/// A thread takes one packed block of b, sized for the L2 cache, and sweeps strips of a past it.
/// Each strip of c gets its epilogue right after its last product, while it is in the L1 cache.
class Gemm {
 public:
  /// A steady b changes only before a call of `prepare`, so the runs between share its packing.
  enum class Right : uint8_t { any, steady };

  Gemm(const Machine& machine, KernelContext& context, const Product& problem, In a, In b,
       const Outlet& to, Right right = Right::any);

  void prepare() const;
  void operator()() const;

 private:
  enum class Packing : uint8_t {
    once,      ///< b is a float32 constant.
    each_run,  ///< b is small, so the threads share one copy.
    ahead,     ///< b is steady.
    by_task,
  };
  struct Blocking {
    int64_t depth, columns;  // Of a block of b.
    int64_t task_rows, task_columns;
    int64_t task_depth;  // If less than k, the tasks' results are added in the end.
    int64_t row_tasks, column_tasks, depth_tasks;
  };
  struct Block {
    int64_t first, depth, column, columns;
  };

  Packing choose_packing(Right right) const;
  Blocking choose_blocking() const;
  int64_t packed_offset(int64_t first, int64_t column) const;
  /// `offset` finds the matrix in its batch.
  void pack_block(int64_t offset, const Block& block, float* packed) const;
  void pack_transposed(int64_t first, int64_t depth, int64_t row, int64_t rows,
                       float* packed) const;
  void run_task(int64_t task, int64_t first, int64_t last, int thread) const;

  Machine machine_;
  Product p_;
  In a_, b_;
  Outlet to_;
  std::optional<ConstantPanels> constant_;
  Packing packing_;
  Blocking block_;
  ColumnSums sums_;
  // The workspace has these parts, in this order.
  int64_t packed_b_floats_, packed_a_floats_, partial_floats_;
  Out workspace_;
};

}  // namespace solder::cpu
