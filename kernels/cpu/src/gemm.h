#pragma once

#include "machine.h"

namespace solder::cpu {

/// c[m,n] = epilogue(a[m,k] · b[k,n]) for dense matrices, or for a batch of them.
///
/// A task packs one block of b, sized for the L2 cache, and sweeps strips of a past it. Each strip
/// of c gets its epilogue right after its last product, while it is in the L1 cache.
class Gemm {
 public:
  /// `column_sums`, if present, receives the sum of each column of c.
  Gemm(const Machine& machine, KernelContext& context, Product problem,
       Buffer<float> column_sums = {});

  void operator()(const float* a, const float* b, float* c, const Epilogue& epilogue = {}) const;

 private:
  struct Blocking {
    int64_t depth, columns, rows;  // Of one block.
    int64_t column_blocks, row_blocks;
  };
  static Blocking choose_blocking(const Machine& machine, const Product& problem);
  void pack_transposed(const float* a, float* packed) const;
  void run_task(int64_t task, const float* a, const float* b, float* c, const Epilogue& epilogue,
                float* panels) const;

  Machine machine_;
  Product problem_;
  Blocking block_;
  ColumnSums sums_;
  Buffer<float> workspace_;
};

}  // namespace solder::cpu
