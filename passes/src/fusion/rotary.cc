// x·cos + turned(x)·sin -> FusedRotaryEmbedding(x, cos, sin), where `turned` takes each pair (a, b)
// of the last axis to (-b, a). That then takes in the ops that split the heads.
#include "fusion/stages.h"
#include "solder/ir/fused_ops.h"
#include "solder/ir/op_attributes.h"

namespace solder::passes {
namespace {

/// The first or the second element of each pair.
Pat member(const std::string& n, size_t slot) {
  const Pat split = op("Split", {var("x"), maybe_var("sizes")}).with_any_attributes();
  return (op("Slice", {var("x"), var(n + " start"), var(n + " end"), var(n + " axis"),
                       maybe_var(n + " step")}) ||
          split.output(slot))
      .as(n);
}

Pat joined(const Pat& a, const Pat& b) {
  return op("Concat", {a, b}).with_any("axis").as("joined");
}

bool is_last_axis(int64_t axis, Expr x) { return wrap_axis(axis, x.rank()) == x.rank() - 1; }

/// Whether that member is half of the last axis of x, from `start` on by `step`.
bool takes(const Match& m, const std::string& n, int64_t start, int64_t step) {
  const Expr x = m["x"];
  const int64_t size = x.type().dim(-1).value();
  const Node& node = m.node(n);
  if (!m[n].type().shape || m[n].type().dim(-1) != size / 2) return false;
  if (node.is("Split"))
    return step == 1 && node.outputs().size() == 2 &&
           is_last_axis(node.attributes().as<attr::Axis>().axis, x);
  const auto first = m[n + " start"].type().ints();
  const auto axis = m[n + " axis"].type().ints();
  return axis && axis->size() == 1 && is_last_axis(axis->front(), x) &&
         (first == Ints{start} || first == Ints{start - size}) &&
         (m[n + " step"] ? m[n + " step"].type().ints() == Ints{step} : step == 1);
}

bool has_pairs(const Match& m, bool is_interleaved) {
  const Type& x = m["x"].type();
  if (!x.shape || x.rank() == 0 || !x.dim(-1).is_static() || !is_float(x.dtype)) return false;
  const int64_t size = x.dim(-1).value();
  const int64_t step = is_interleaved ? 2 : 1;
  return size > 0 && size % 2 == 0 && takes(m, "a", 0, step) &&
         takes(m, "b", is_interleaved ? 1 : size / 2, step) && m["joined"].type().shape &&
         is_last_axis(m.node("joined").attributes().as<attr::Axis>().axis, m["joined"]);
}

Rewrite halves(const Match& m) {
  return has_pairs(m, false) ? emit("FusedRotaryEmbedding", {m["x"], m["cos"], m["sin"]})
                             : Rewrite();
}

Rewrite neighbours(const Match& m) {
  if (!has_pairs(m, true)) return {};
  Shape column = m["a"].type().dims();
  column.emplace_back(1);
  if (m["left"].type().shape != column || m["right"].type().shape != column ||
      !provably_same(m["turned"].type(), m["x"].type()))
    return {};
  return emit("FusedRotaryEmbedding", {m["x"], m["cos"], m["sin"]}, {{"interleaved", 1}});
}

Rewrite halves_apart(const Match& m) {
  if (!has_pairs(m, false)) return {};
  Exprs inputs = {m["x"]};
  for (const Expr& table : {m["cos"], m["sin"]}) {
    if (!table.type().shape || table.rank() == 0 || table.type().dim(-1) != m["a"].type().dim(-1))
      return {};
    inputs.push_back(concat({table, table}, -1));
  }
  return emit("FusedRotaryEmbedding", inputs);
}

Rewrite take_heads(const Match& m) {
  if (!m["merged"].type().shape || !splits_heads(m["merged"].type(), m["split"].type())) return {};
  Attributes attributes = m.root().attributes();
  attributes.set("heads", m["split"].type().dim(2).value());
  return emit("FusedRotaryEmbedding", {m["merged"], m["cos"], m["sin"]}, attributes);
}

}  // namespace

Pass fused_rotary() {
  const Pat x = var("x");
  const Pat cos = var("cos");
  const Pat sin = var("sin");
  const Pat a = member("a", 0);
  const Pat b = member("b", 1);
  const Pat stacked =
      joined(view(Neg(b), "left shape").as("left"), view(a, "right shape").as("right"));
  const Pat by_head = swapped_heads(view(var("merged"), "shape").as("split"));
  return rule_pass(
      "fused_rotary", "Fuse rotary positions, with the splitting of their heads",
      {{"rotary_halves", x * cos + joined(Neg(b), a) * sin, halves},  // Llama, GPT-NeoX
       {"rotary_neighbours", x * cos + view(stacked, "shape").as("turned") * sin,
        neighbours},  // GPT-J
       {"rotary_halves_apart", joined(a * cos - b * sin, b * cos + a * sin),
        halves_apart},  // gpt-oss
       {"rotary_heads", op("FusedRotaryEmbedding", {by_head, cos, sin}).with_any("interleaved"),
        take_heads}},
      cleaning_passes());
}

}  // namespace solder::passes
