// What an attention's masks do to one row of its scores.
#pragma once

#include "machine.h"
#include "solder/kernels/heads.h"

namespace solder::cpu {

struct ScoreRow {
  int64_t item, head, query;

  int64_t offset(const Ints& strides) const {
    return item * strides[0] + head * strides[1] + query * strides[2];
  }
};

class RowMasks {
 public:
  RowMasks(const Machine& machine, KernelContext& context, const AttentionLayout& layout);

  /// Before each run's other calls.
  void find_reaches() const;
  /// The number of keys beyond which all are hidden from so many rows, from `first` on.
  int64_t reach(ScoreRow first, int64_t rows) const;

  /// Turns the first `count` products of a row into its scores.
  void apply(ScoreRow row, int64_t count, float* scores) const;
  /// Where the mask replaces scores.
  void fill(ScoreRow row, int64_t count, float value, float* scores) const;

 private:
  const uint8_t* keep(ScoreRow row) const {
    return reinterpret_cast<const uint8_t*>(keep_.buffer.get()) + row.offset(keep_.strides);
  }
  int64_t reach_of(ScoreRow row) const;
  void round(int64_t count, float* scores) const;

  Machine machine_;
  Attention settings_;
  DType score_type_;
  int64_t keys_;
  std::vector<Term> biases_;
  Term keep_;
  Ints mask_rows_ = {1, 1, 1};  // The batch, heads and queries by which the masks differ.
  Ints reach_strides_;
  Buffer<int64_t> reaches_;
};

}  // namespace solder::cpu
