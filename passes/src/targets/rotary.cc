// FusedRotaryEmbedding(x, cos, sin) -> RotaryEmbedding(x, 0, 1, …, half of cos, half of sin)
#include <algorithm>
#include <ranges>

#include "solder/ir/fused_ops.h"
#include "solder/ir/op_attributes.h"
#include "targets/spellings.h"

namespace solder::passes {
namespace {

bool has_equal_pairs(const Tensor& table, bool is_interleaved) {
  const int64_t size = table.sizes().back();
  return size % 2 == 0 &&
         std::ranges::all_of(std::views::iota(int64_t{0}, table.size()), [&](int64_t i) {
           const bool is_first = is_interleaved ? i % 2 == 0 : i % size < size / 2;
           return !is_first || table.at(i) == table.at(i + (is_interleaved ? 1 : size / 2));
         });
}

/// The operand whose rows the node only maps, picks or repeats. Null if it does more.
const Value* source_of_rows(const Node& node) {
  if (!node.def()) return nullptr;
  const Value* x = node.input(0);
  if (node.is("Mul") && x->scalar()) return node.input(1);
  if (node.is("Cast") || (node.is("Mul") && node.input(1)->scalar()) ||
      (node.def()->scalar && node.inputs().size() == 1))
    return x;
  if (!x || !x->type().shape || x->type().rank() == 0) return nullptr;
  const int64_t last = x->type().rank() - 1;
  if (node.is("Gather"))
    return wrap_axis(node.attributes().as<attr::Axis>().axis, last + 1) != last ? x : nullptr;
  if (node.is("Slice")) return node.input(4) && node.input(4)->scalar() != 1 ? nullptr : x;
  return node.def()->is_view || node.is("Expand") ? x : nullptr;
}

/// Whether both numbers of each pair in a row are known to be the same.
bool has_equal_pairs(const Value* table, const Dim& size, bool is_interleaved) {
  for (; table; table = table->producer() ? source_of_rows(*table->producer()) : nullptr) {
    const Type& type = table->type();
    if (!type.shape || type.rank() == 0 || type.dim(-1) != size) return false;
    if (table->constant()) return has_equal_pairs(*table->constant(), is_interleaved);
    if (const Node* join = table->producer(); join && join->is("Concat"))
      return !is_interleaved && join->inputs().size() == 2 && join->input(0) == join->input(1) &&
             wrap_axis(join->attributes().as<attr::Axis>().axis, type.rank()) == type.rank() - 1;
  }
  return false;
}

}  // namespace

Expr as_runtime_rotary(Builder& builder, const Node& node) {
  const auto [is_interleaved, heads] = node.attributes().as<Rotary>();
  const Exprs x = builder(node.inputs());
  const Type& result = node.output()->type();
  if (result.dtype != DType::float32 || result.rank() != 4 || x[0].rank() != (heads != 0 ? 3 : 4) ||
      !to_ints({result.dim(1), result.dim(3)}) || result.dim(0) != x[0].type().dim(0) ||
      result.dim(2) != x[0].type().dim(-2))
    return {};
  const int64_t size = result.dim(3).value();
  const auto is_shared_by_heads = [&](Expr table) {
    return (table.rank() < 3 || table.type().dim(-3) == 1) &&
           has_equal_pairs(table.value(), size, is_interleaved);
  };
  if (!is_shared_by_heads(x[1]) || !is_shared_by_heads(x[2])) return {};

  // Each place of each row of the batch gets a row of the tables.
  const Expr places = concat({sizes_of(x[0], 0, 1), sizes_of(x[0], -2, -1)});
  const Expr spread =
      concat({slice(places, 0, 0, 1), places.ints({1}), slice(places, 0, 1, 2), places.ints({1})});
  const auto halved = [&](Expr table) {
    const Expr half =
        emit("Slice", {table, table.ints({0}), table.ints({is_interleaved ? size : size / 2}),
                       table.ints({-1}), table.ints({is_interleaved ? 2 : 1})});
    // ONNX Runtime wants a row for each place even if the batch is empty.
    const Expr spare =
        emit("Expand", {half.scalar(0), concat({slice(places, 0, 1, 2), half.ints({size / 2})})});
    return concat({reshape(emit("Expand", {half, spread}), {-1, size / 2}), spare});
  };
  const Expr count = reshape(slice(places, 0, 0, 1) * slice(places, 0, 1, 2), {});
  const Expr rows = emit("Range", {places.scalar(0), count, places.scalar(1)});
  const Expr y =
      emit("com.microsoft.RotaryEmbedding",
           {x[0], emit("Reshape", {rows, places}, {{"allowzero", 1}}), halved(x[1]), halved(x[2])},
           {{"interleaved", is_interleaved}});
  if (heads == 0) return y;
  return transpose(reshape(y, {0, 0, heads, size}), {0, 2, 1, 3});
}

}  // namespace solder::passes
