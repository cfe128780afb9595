#include "row_masks.h"

#include "solder/ir/mask_cover.h"

namespace solder::cpu {

RowMasks::RowMasks(const Machine& machine, KernelContext& context, const AttentionLayout& layout)
    : machine_(machine),
      settings_(layout.settings),
      score_type_(layout.score_type),
      keys_(layout.keys),
      keep_(Term::of(context, layout.first + Attention::keep)) {
  const Ints all = {layout.batch, layout.heads, layout.queries};
  for (const size_t slot : {Attention::bias, Attention::second_bias, Attention::keep}) {
    const Term term = Term::of(context, layout.first + slot);
    if (term.buffer && slot != Attention::keep) biases_.push_back(term);
    for (size_t axis = 0; axis < all.size(); ++axis) {
      if (term.strides[axis] != 0) mask_rows_[axis] = all[axis];
    }
  }
  reach_strides_ = broadcast_strides(mask_rows_, all);
  reaches_ = context.scratch<int64_t>(element_count(mask_rows_));
}

void RowMasks::find_reaches() const {
  machine_.for_ranges(element_count(mask_rows_), keys_, [&](int64_t begin, int64_t end, int64_t) {
    for (int64_t i = begin; i < end; ++i) {
      const auto [matrix, query] = std::div(i, mask_rows_[2]);
      reaches_.get()[i] = reach_of({matrix / mask_rows_[1], matrix % mask_rows_[1], query});
    }
  });
}

int64_t RowMasks::reach_of(ScoreRow row) const {
  const auto level = [&](int64_t key) {
    const bool is_filled = keep_.buffer && keep(row)[key * keep_.strides[3]] == 0;
    if (is_filled && settings_.fills_last) return settings_.fill;
    float sum = is_filled ? settings_.fill : 0;
    for (const Term& bias : biases_)
      sum += bias.buffer.get()[row.offset(bias.strides) + key * bias.strides[3]];
    return sum;
  };
  int64_t end = keys_;
  while (end > 1 && level(end - 1) < -2 * kHidingGap) --end;
  return level(end - 1) > -kHidingGap ? end : keys_;
}

int64_t RowMasks::reach(ScoreRow first, int64_t rows) const {
  const int64_t* reaches = reaches_.get() + first.offset(reach_strides_);
  return *std::max_element(reaches, reaches + (reach_strides_[2] == 0 ? 1 : rows));
}

void RowMasks::apply(ScoreRow row, int64_t count, float* scores) const {
  const VectorKernels& vector = *machine_.vector;
  if (settings_.scale != 1)
    vector.binary(Binary::mul, scores, 1, &settings_.scale, 0, count, scores);
  if (!settings_.fills_last) fill(row, count, settings_.fill, scores);
  for (const Term& bias : biases_) {
    vector.binary(Binary::add, scores, 1, bias.buffer.get() + row.offset(bias.strides),
                  bias.strides[3], count, scores);
    if (is_half(score_type_)) round(count, scores);
  }
  if (settings_.fills_last) fill(row, count, settings_.fill, scores);
}

void RowMasks::fill(ScoreRow row, int64_t count, float value, float* scores) const {
  if (!keep_.buffer) return;
  const uint8_t* kept = keep(row);
  for (int64_t i = 0, step = keep_.strides[3]; i < count; ++i)
    scores[i] = kept[i * step] ? scores[i] : value;
}

void RowMasks::round(int64_t count, float* scores) const {
  constexpr int64_t kPiece = 512;
  uint16_t halves[kPiece];
  for (int64_t done = 0; done < count; done += kPiece) {
    const int64_t piece = std::min(kPiece, count - done);
    machine_.vector->narrow(score_type_, scores + done, piece, halves);
    machine_.vector->widen(score_type_, halves, piece, scores + done);
  }
}

}  // namespace solder::cpu
