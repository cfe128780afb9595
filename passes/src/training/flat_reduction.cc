// A bucket has a row for each process that is to get a part, or else one row. Its tensors lie side
// by side in it, and then comes the weight if that is needed.
#include <cmath>

#include "solder/ir/op_attributes.h"
#include "training/data_parallel.h"

namespace solder::passes {

Expr padded_to(Expr x, int64_t count, int64_t length) {
  if (count == length) return x;
  const Expr zeros = x.literal(Tensor(x->dtype(), {length - count}));
  return count == 0 ? zeros : concat({x, zeros});
}

FlatReduction::FlatReduction(Builder& builder, const Node& all_reduce,
                             const std::vector<std::pair<size_t, int64_t>>& slots,
                             int64_t processes, bool scatters) {
  constexpr int64_t kAlignment = 64;  // In elements, so that a kernel can take each where it lies.
  const std::string reduction = all_reduce.attributes().as<attr::AllReduce>().reduction;
  const bool is_max = reduction == "max";
  const Expr own_weight = builder(all_reduce.input(0));
  const int64_t rows = scatters ? processes : 1;

  Exprs columns;
  std::vector<std::pair<int64_t, int64_t>> places;
  int64_t width = 0;
  for (const auto& [slot, count] : slots) {
    const int64_t length = part_length(count, rows);
    const int64_t gap = (kAlignment - length % kAlignment) % kAlignment;
    const Expr x = reshape(builder(all_reduce.input(slot)), {count});
    if (length > 0) columns.push_back(reshape(padded_to(x, count, rows * length), {rows, length}));
    if (gap > 0) columns.push_back(x.literal(Tensor(DType::float32, {rows, gap})));
    places.emplace_back(width, width + length);
    width += length + gap;
  }
  const bool needs_weight = reduction == "mean" || width == 0 ||
                            (all_reduce.output(0) && !all_reduce.output(0)->uses().empty());
  if (needs_weight) {
    const Expr ones = own_weight.literal(
        Tensor::of(DType::float32, {rows, kAlignment}, std::vector(rows * kAlignment, 1.0)));
    columns.push_back(is_max ? ones * own_weight : ones);
  }

  const auto is_positive = [](Expr x) { return emit("Greater", {x, x.scalar(0)}); };
  const Expr bucket = concat(columns, 1);
  const Expr given = where(is_positive(own_weight), is_max ? bucket : bucket * own_weight,
                           bucket.scalar(is_max ? -HUGE_VAL : 0));
  Exchange exchange{is_max ? Exchange::Kind::max : Exchange::Kind::sum, processes};
  if (scatters) exchange.kind = Exchange::Kind::scatter;
  const Expr reduced = exchange.emit({given})[0];

  for (const auto& [first, last] : places) results.push_back(slice(reduced, 0, first, last));
  if (needs_weight) weight = reshape(slice(reduced, 0, width, width + 1), {});
  if (reduction != "mean") return;
  const Expr factor = where(is_positive(weight), 1 / weight, weight.scalar(0));
  for (Expr& result : results) result = result * factor;
}

}  // namespace solder::passes
