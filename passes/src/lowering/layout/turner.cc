#include "lowering/layout/turner.h"

#include <algorithm>
#include <numeric>

#include "solder/ir/op_geometry.h"

namespace solder::passes {
namespace {

constexpr const char* kTurnsBack = "turns_back";

bool has_one_element(const Value& x) { return x.type().shape && product(x.type().dims()) == 1; }

/// Whether the two layouts are the same bytes.
bool has_one_layout(const Type& type) {
  const std::span dims = type.dims();
  return dims.size() < 3 || dims[1] == 1 || product(dims.subspan(2)) == 1;
}

/// An Expand, or a map after one, such as the gradient of a mean has.
bool spreads_something_small(const Value& x, int depth) {
  constexpr int kDeepest = 4;
  const Node* node = x.producer();
  if (!node || depth > kDeepest) return false;
  if (node->is("Expand")) {
    const Type& target = node->input(1)->type();
    return target.is_static() && target.sizes() == Ints{x.type().rank()} &&
           node->input(0)->type().shape && node->input(0)->type().rank() <= x.type().rank() &&
           (has_one_element(*node->input(0)) || (node->input(0)->type().rank() == x.type().rank() &&
                                                 has_one_layout(node->input(0)->type())));
  }
  const auto is_small = [&](const Value* operand) {
    return operand && (has_one_element(*operand) ||
                       (operand->type().shape && spreads_something_small(*operand, depth + 1)));
  };
  return node->def()->scalar && std::ranges::all_of(node->inputs(), is_small);
}

}  // namespace

Ints channel_order(int64_t rank, bool to_last) {
  Ints order(rank);
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin() + 1, to_last ? order.begin() + 2 : order.end() - 1, order.end());
  return order;
}

int64_t axis_when_last(int64_t axis, int64_t rank) {
  return channel_order(rank, false)[wrap_axis(axis, rank)];
}

Ints spatial_axes(int64_t rank) {
  Ints axes(rank - 2);
  std::iota(axes.begin(), axes.end(), 1);
  return axes;
}

Expr turned_back(Expr last) {
  return emit("Transpose", {last}, {{"perm", channel_order(last.rank(), false)}, {kTurnsBack, 1}});
}

Value* last_source(const Value* x) {
  const Node* node = x ? x->producer() : nullptr;
  return node && node->is("Transpose") && node->attributes().has(kTurnsBack) ? node->input(0)
                                                                             : nullptr;
}

Value* transposed_from_last(const Value& x) {
  const Node* node = x.producer();
  const int64_t rank = x.type().rank();
  return node && node->is("Transpose") && rank > 2 &&
                 permutation(node->attributes(), rank) == channel_order(rank, false)
             ? node->input(0)
             : nullptr;
}

Value* behind_reshapes(Value* x) {
  while (x && x->producer() && x->producer()->def()->is_view) x = x->producer()->input(0);
  return x;
}

bool turns_for_free(const Value& x) {
  return x.constant() || has_one_layout(x.type()) || transposed_from_last(x) ||
         spreads_something_small(x, 0);
}

Expr Turner::last(Expr x, int64_t rank) {
  if (has_one_element(*x.value()) && x.rank() < rank) return x;
  const std::pair key(x.value(), rank);
  if (!images_.contains(key)) images_[key] = turn(x, rank).value();
  return x.builder()(images_.at(key));
}

Expr Turner::turn(Expr x, int64_t rank) {
  Builder& builder = x.builder();
  const Ints order = channel_order(rank, true);
  if (x.rank() < rank) {
    Ints missing(rank - x.rank());
    std::iota(missing.begin(), missing.end(), 0);
    return transpose(unsqueeze(x, missing), order);
  }
  if (Value* source = transposed_from_last(*x.value())) return builder(source);
  if (!spreads_something_small(*x.value(), 0)) return transpose(x, order);
  NodeSpec spec = x->producer()->spec();
  for (Value*& input : spec.inputs) {
    const bool is_target = spec.op == "Expand" && &input == &spec.inputs[1];
    input =
        (is_target ? emit("Gather", {builder(input), x.ints(order)}) : last(builder(input), rank))
            .value();
  }
  return builder.add(std::move(spec))[0];
}

Expr Turner::weight(Expr w, bool to_last) {
  const Ints order = channel_order(w.rank(), to_last);
  const std::span dims = w.type().dims();
  const bool moves_nothing = to_last ? has_one_layout(w.type())
                                     : dims.back() == 1 || product(dims.subspan(1)) == dims.back();
  Value*& turned = weights_[w.value()];
  if (!turned)
    turned = emit(moves_nothing || w->constant() ? "Transpose" : "Reorder", {w}, {{"perm", order}})
                 .value();
  return w.builder()(turned);
}

}  // namespace solder::passes
