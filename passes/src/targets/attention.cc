// FusedAttention, for runtimes whose own attention op takes one bias of the full size.
#include <algorithm>
#include <cmath>

#include "solder/ir/fused_ops.h"
#include "targets/spellings.h"

namespace solder::passes {
namespace {

class Operands {
 public:
  Operands(Builder& builder, const Node& node)
      : a(Attention::of(node.attributes())),
        x_(builder(node.inputs())),
        result_(node.output()->type()) {
    x_.resize(Attention::keep + 1);
    qkv = {x_[0], x_[1], x_[2]};
    if (!qkv[1]) {
      const int64_t size = x_[0].type().dim(2).value() / (a.heads + 2 * a.kv_heads);
      qkv = split(x_[0], 2, {a.heads * size, a.kv_heads * size, a.kv_heads * size});
    }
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

  /// [batch or 1, heads or 1, queries, keys], or absent.
  Expr bias() const {
    Expr sum = total_bias();
    if (!sum ||
        (sum.rank() == 4 && sum.type().dim(2) == length(0) && sum.type().dim(3) == length(1)))
      return sum;
    const auto sizes = [&](size_t i) { return sizes_of(qkv[i], -2, -1); };
    return emit("Expand", {sum, concat({sum.ints({1, 1}), sizes(0), sizes(1)})});
  }

  /// The node's result, from the runtime's in either layout.
  Expr finished(Expr y) const {
    // Such a runtime does not say what a row gives in which everything is hidden.
    if (Expr sum = a.guards_nan ? total_bias() : Expr()) {
      while (sum.rank() < 4) sum = unsqueeze(sum, {0});
      Expr sees = emit("Greater", {emit("ReduceMax", {sum, sum.ints({3})}), sum.scalar(-HUGE_VAL)});
      if (y.rank() == 3 && sees.type().dim(1) == 1) {
        sees = emit("Squeeze", {sees, sum.ints({1})});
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

 private:
  static Expr split_heads(Expr x, const Dim& heads, const Dim& size) {
    return transpose(reshape(x, {0, 0, heads.value(), size.value()}), {0, 2, 1, 3});
  }
  static Expr merge_heads(Expr x, const Dim& width) {
    return reshape(transpose(x, {0, 2, 1, 3}), {0, 0, width.value()});
  }

  Expr total_bias() const {
    Expr sum = x_[Attention::bias];
    if (const Expr second = x_[Attention::second_bias]) sum = sum ? sum + second : second;
    return sum;
  }

  Exprs x_;
  Type result_;
};

}  // namespace

Expr as_standard_attention(Builder& builder, const Node& node) {
  const Operands x(builder, node);
  if (!x.is_plain) return {};
  Attributes attributes = {{"scale", x.a.scale}};
  const bool is_merged =
      std::ranges::all_of(x.qkv, [](Expr operand) { return operand.rank() == 3; });
  if (!is_merged)
    return x.finished(
        emit("Attention", {x.by_head(0), x.by_head(1), x.by_head(2), x.bias()}, attributes));
  attributes.set("q_num_heads", x.a.heads);
  attributes.set("kv_num_heads", x.a.kv_heads);
  return x.finished(emit("Attention", {x.qkv[0], x.qkv[1], x.qkv[2], x.bias()}, attributes));
}

Expr as_multi_head_attention(Builder& builder, const Node& node) {
  const Operands x(builder, node);
  if (!x.is_plain || x.heads(0) != x.heads(1) || x.size(0) != x.size(2) ||
      x.qkv[0]->dtype() != DType::float32)
    return {};
  const bool has_cache = x.qkv[1].rank() == 4 && x.qkv[2].rank() == 4;
  return x.finished(emit("MultiHeadAttention",
                         {x.merged(0),
                          has_cache ? x.qkv[1] : x.merged(1),
                          has_cache ? x.qkv[2] : x.merged(2),
                          {},
                          {},
                          x.bias()},
                         {{"num_heads", x.heads(0).value()}, {"scale", x.a.scale}}));
}

}  // namespace solder::passes
