// FusedAttention, for runtimes whose own attention op takes one bias of the full size.
#include <algorithm>
#include <cmath>
#include <ranges>

#include "solder/ir/fused_ops.h"
#include "solder/ir/mask_cover.h"
#include "solder/ir/op_attributes.h"
#include "targets/spellings.h"

namespace solder::passes {
namespace {

/// Whether some row of a bias may leave no key in sight, or make its softmax NaN.
bool may_hide_a_row(Expr bias) {
  constexpr double kHiding = -100;
  const Tensor* known = bias->constant();
  if (!known) return true;
  const int64_t keys = known->sizes().back();
  for (int64_t first = 0; first < known->size(); first += keys) {
    const auto is_seen = [&](int64_t i) { return known->at(i) > kHiding; };
    const auto spoils = [&](int64_t i) { return !(known->at(i) < HUGE_VAL); };
    const auto row = std::views::iota(first, first + keys);
    if (std::ranges::none_of(row, is_seen) || std::ranges::any_of(row, spoils)) return true;
  }
  return false;
}

Expr row_maxima(Expr bias) { return emit("ReduceMax", {bias, bias.ints({-1})}); }

/// A bias with the same softmax, in which no runtime finds a hidden row. The standard's Attention
/// gives zeros for a row of -∞, and ONNX Runtime's for a row of the lowest float too, where a
/// softmax gives NaN and equal weights. The first row becomes NaN, and the second is raised to a
/// level that still rounds the scores away.
Expr without_hidden_rows(Expr bias) {
  const Expr level = bias.scalar(-1e20);
  const Expr top = row_maxima(bias);
  return where(emit("Less", {top, level}), bias - top + level, bias);
}

bool is_cache(Expr x) {
  const Node* join = x->producer();
  return join && join->is("Concat") && join->inputs().size() == 2 && x.rank() == 4 &&
         join->input(0)->origin() == Origin::input &&
         wrap_axis(join->attributes().as<attr::Axis>().axis, 4) == 2;
}

class Operands {
 public:
  /// Whether a cache of keys may be empty where that of the values is not.
  enum class Caches : uint8_t { any, of_one_length };

  Operands(Builder& builder, const Node& node, Caches caches = Caches::any)
      : a(Attention::of(node.attributes())),
        x_(builder(node.inputs())),
        result_(node.output()->type()) {
    x_.resize(Attention::keep + 1);
    qkv = {x_[0], x_[1], x_[2]};
    if (!qkv[1]) {
      const int64_t size = x_[0].type().dim(2).value() / (a.heads + 2 * a.kv_heads);
      qkv = split(x_[0], 2, {a.heads * size, a.kv_heads * size, a.kv_heads * size});
    }
    // Batch axes of one name may still broadcast, which such a runtime does only for the bias.
    Exprs batched = qkv;
    for (const Expr& term : {x_[Attention::bias], x_[Attention::second_bias]}) {
      if (term && term.rank() == 4) batched.push_back(term);
    }
    for (const Expr& other : result_.dim(0).name().empty() ? Exprs() : batched) {
      for (Expr& x : qkv) {
        if (broadcast(x.type().dim(0), other.type().dim(0)) != x.type().dim(0))
          x = emit("Expand", {x, concat({sizes_of(other, 0, 1), x.ints(Ints(x.rank() - 1, 1))})});
      }
    }
    // So may a bias spread a single key over all the values.
    const bool are_caches = caches == Caches::of_one_length && is_cache(qkv[1]) && is_cache(qkv[2]);
    if (x_[Attention::bias] && !are_caches && !length(1).is_static() && length(1) != length(2))
      qkv[1] = emit("Expand", {qkv[1], concat({sizes_of(qkv[2], -2, -1), qkv[1].ints({1})})});
    // A fill is no bias: it also hides a score that is NaN.
    const auto is_mixed = [&](Expr bias) { return bias && bias->dtype() != result_.dtype; };
    is_plain =
        !is_mixed(x_[Attention::bias]) && !is_mixed(x_[Attention::second_bias]) &&
        node.outputs().size() == 1 && a.ratio == 0 && a.scale > 0 && !x_[Attention::keep] &&
        to_ints({heads(0), heads(1), size(0), size(2)}) && heads(1) == heads(2) &&
        (heads(1) != 1 || heads(0) != 0) && heads(0).value() >= heads(1).value() &&
        batch(1) == batch(0) && batch(2) == batch(0) && result_.dim(0) == batch(0) &&
        result_.dim(a.merges_heads ? 1 : 2) == length(0) &&
        result_.dim(a.merges_heads ? 2 : 1) == (a.merges_heads ? heads(0) * size(2) : heads(0));
    if (!is_plain) return;
    for (const Expr& term : {x_[Attention::bias], x_[Attention::second_bias]}) {
      if (term) bias = bias ? bias + term : term;
    }
    if (bias && bias.rank() == 0) bias = unsqueeze(bias, {0});
    may_hide_rows = bias && may_hide_a_row(bias);
  }

  Dim batch(size_t i) const { return qkv[i].type().dim(0); }
  Dim length(size_t i) const { return qkv[i].type().dim(-2); }
  Dim heads(size_t i) const {
    return qkv[i].rank() == 4 ? qkv[i].type().dim(1) : (i == 0 ? a.heads : a.kv_heads);
  }
  Dim size(size_t i) const {
    return qkv[i].rank() == 4 ? qkv[i].type().dim(3) : qkv[i].type().dim(2) / heads(i);
  }

  Expr by_head(size_t i) const {
    return qkv[i].rank() == 4 ? qkv[i] : split_heads(qkv[i], heads(i), size(i));
  }
  Expr merged(size_t i) const {
    return qkv[i].rank() == 3 ? qkv[i] : merge_heads(qkv[i], heads(i) * size(i));
  }

  /// A bias as [batch or 1, heads or 1, queries, keys]. It may be absent.
  Expr expanded(Expr sum) const {
    if (!sum ||
        (sum.rank() == 4 && sum.type().dim(2) == length(0) && sum.type().dim(3) == length(1)))
      return sum;
    const auto sizes = [&](size_t i) { return sizes_of(qkv[i], -2, -1); };
    return emit("Expand", {sum, concat({sum.ints({1, 1}), sizes(0), sizes(1)})});
  }

  /// The node's result, from the runtime's in either layout.
  Expr finished(Expr y) const {
    // Runtimes differ on a row in which everything is hidden, and none has the guard for +∞.
    if (a.guards_nan && may_hide_rows) {
      Expr sees = emit("Less", {emit("Abs", {row_maxima(bias)}), bias.scalar(HUGE_VAL)});
      while (sees.rank() < 4) sees = unsqueeze(sees, {0});
      if (y.rank() == 3 && sees.type().dim(1) == 1) {
        sees = emit("Squeeze", {sees, sees.ints({1})});
      } else if (y.rank() == 3) {
        y = split_heads(y, heads(0), size(2));
      }
      y = where(sees, y, y.scalar(0));
    }
    if (a.merges_heads == (y.rank() == 3)) return y;
    return a.merges_heads ? merge_heads(y, heads(0) * size(2)) : split_heads(y, heads(0), size(2));
  }

  Attention a;
  Exprs qkv;
  bool is_plain = false;
  Expr bias;  ///< The sum of both, if it is plain and has any.
  bool may_hide_rows = false;

 private:
  static Expr split_heads(Expr x, const Dim& heads, const Dim& size) {
    return transpose(reshape(x, {0, 0, heads.value(), size.value()}), {0, 2, 1, 3});
  }
  static Expr merge_heads(Expr x, const Dim& width) {
    return reshape(transpose(x, {0, 2, 1, 3}), {0, 0, width.value()});
  }

  Exprs x_;
  Type result_;
};

bool suits_onnxruntime(const Operands& x) {
  return x.is_plain && x.size(0) == x.size(2) && x.qkv[0]->dtype() == DType::float32;
}

/// Whether it is a cache with one more row, which only `attention` and the caller read.
bool appends_one_row(Expr cache, const Node& attention) {
  const auto is_expected = [&](const Use& use) { return !use.node || use.node == &attention; };
  return is_cache(cache) && cache->producer()->input(1)->type().dim(2) == 1 &&
         std::ranges::all_of(cache->uses(), is_expected);
}

/// Whether a constant bias leaves each query a key, and no later one.
bool hides_the_future(const Operands& x) {
  const Tensor* bias = x.bias && !x.may_hide_rows ? x.bias->constant() : nullptr;
  if (!bias || x.bias.rank() < 2 || x.length(0) != x.length(1) ||
      x.length(0) != x.bias.type().dim(-1) || x.length(0) != x.bias.type().dim(-2))
    return false;
  const int64_t length = x.length(0).value();
  return std::ranges::all_of(std::views::iota(int64_t{0}, bias->size()), [&](int64_t i) {
    return i % length <= i / length % length || bias->at(i) < -kHidingGap;
  });
}

}  // namespace

Expr as_standard_attention(Builder& builder, const Node& node) {
  const Operands x(builder, node);
  // In 16 bits, a hidden row's answer turns on where a runtime rounds its scores.
  if (!x.is_plain || (x.may_hide_rows && is_half(x.bias->dtype()))) return {};
  const Expr mask = x.expanded(x.may_hide_rows ? without_hidden_rows(x.bias) : x.bias);
  Attributes attributes = {{"scale", x.a.scale}};
  const bool is_merged =
      std::ranges::all_of(x.qkv, [](Expr operand) { return operand.rank() == 3; });
  // Where ONNX's checker cannot tell the width of merged values, it takes the result's for 0.
  const Node* view = x.qkv[2]->producer();
  if (!is_merged || (view && view->is("Reshape") && !view->input(1)->constant()))
    return x.finished(
        emit("Attention", {x.by_head(0), x.by_head(1), x.by_head(2), mask}, attributes));
  attributes.set("q_num_heads", x.a.heads);
  attributes.set("kv_num_heads", x.a.kv_heads);
  return x.finished(emit("Attention", {x.qkv[0], x.qkv[1], x.qkv[2], mask}, attributes));
}

Expr as_multi_head_attention(Builder& builder, const Node& node) {
  const Operands x(builder, node, Operands::Caches::of_one_length);
  if (!suits_onnxruntime(x)) return {};
  const int64_t heads = x.heads(1).value(), group = x.heads(0).value() / heads;
  const bool has_cache = x.qkv[1].rank() == 4 && x.qkv[2].rank() == 4;
  const auto attend = [&](Expr q, Expr bias) {
    return emit(
        "MultiHeadAttention",
        {q, has_cache ? x.qkv[1] : x.merged(1), has_cache ? x.qkv[2] : x.merged(2), {}, {}, bias},
        {{"num_heads", heads}, {"scale", x.a.scale}});
  };
  const Expr bias = x.expanded(x.bias);
  if (group == 1) return x.finished(attend(x.merged(0), bias));

  // The heads that share keys become more queries of one head, so no key is repeated.
  if (bias && bias.type().dim(1) != 1) return {};
  const int64_t size = x.size(0).value();
  const auto regrouped = [size](Expr all, int64_t outer, int64_t inner, int64_t width) {
    return reshape(transpose(reshape(all, {0, -1, outer, inner, size}), {0, 1, 3, 2, 4}),
                   {0, -1, width});
  };
  const auto for_each_head = [&](Expr rows) {
    const Expr copies = emit("Expand", {unsqueeze(rows, {3}), rows.ints({group, 1})});
    return emit("Reshape", {copies, concat({rows.ints({0, 1, -1}), sizes_of(rows, 3, 4)})});
  };
  const Expr y = attend(regrouped(x.merged(0), heads, group, heads * size),
                        bias ? for_each_head(bias) : Expr());
  return x.finished(
      emit("Reshape", {regrouped(y, group, heads, group * heads * size),
                       concat({sizes_of(x.merged(0), 0, 2), y.ints({group * heads * size})})}));
}

Expr as_group_query_attention(Builder& builder, const Node& node) {
  const Operands x(builder, node, Operands::Caches::of_one_length);
  if (!suits_onnxruntime(x) || x.size(0).value() % 8 != 0) return {};
  const int64_t width = x.heads(1).value() * x.size(0).value();
  const bool appends = x.length(0) == 1 && appends_one_row(x.qkv[1], node) &&
                       appends_one_row(x.qkv[2], node) && x.qkv[1].value() != x.qkv[2].value();
  if (!appends && (x.heads(0) == x.heads(1) || !hides_the_future(x))) return {};

  Exprs fresh, past(2);
  for (const size_t i : {1, 2}) {
    if (appends) past[i - 1] = builder(x.qkv[i]->producer()->input(0));
    fresh.push_back(appends ? reshape(builder(x.qkv[i]->producer()->input(1)), {0, 1, width})
                            : x.merged(i));
  }
  const Expr q = x.merged(0), queries = sizes_of(q, 1, 2);
  const Expr total = appends ? sizes_of(past[0], 2, 3) + queries : queries;
  const Expr last = emit("Expand", {cast(total - 1, DType::int32), sizes_of(q, 0, 1)});
  const Expr bias =
      x.bias ? emit("Expand", {x.bias, concat({q.ints({1, 1}), queries, total})}) : Expr();
  const Exprs results = emit("GroupQueryAttention",
                             {q,
                              fresh[0],
                              fresh[1],
                              past[0],
                              past[1],
                              last,
                              reshape(cast(total, DType::int32), {}),
                              {},
                              {},
                              {},
                              bias},
                             {{"num_heads", x.heads(0).value()},
                              {"kv_num_heads", x.heads(1).value()},
                              {"scale", x.a.scale}},
                             {true, true, true});
  for (size_t i = 1; appends && i <= 2; ++i) {
    builder.graph().set_type(results[i].value(), x.qkv[i].type());
    builder.graph().replace_all_uses(x.qkv[i].value(), results[i].value());
  }
  return x.finished(results[0]);
}

}  // namespace solder::passes
