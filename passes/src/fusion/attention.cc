// [dropout]([guard](softmax(scale·q·kᵀ [filled where hidden] [+ bias] [+ bias]))) · v
//   -> FusedAttention(q, k, v, ...)
// That then takes in the ops that split, repeat and merge its heads.
#include <algorithm>

#include "fusion/stages.h"
#include "solder/ir/fused_ops.h"
#include "solder/ir/op_attributes.h"

namespace solder::passes {
namespace {

Pat scaled(const Pat& x, const std::string& n) {
  return x * scalar("factor" + n) || x / scalar("divisor" + n);
}

double scale_in(const Match& m, const std::string& n) {
  return m["factor" + n] ? m.number("factor" + n)
                         : (m["divisor" + n] ? 1 / m.number("divisor" + n) : 1);
}

Pat spelled_out() {
  const auto maybe_scaled = [](const Pat& x, const char* n) { return scaled(x, n) || x; };
  const auto filled = [](const Pat& x) {
    return Where(var("keep"), x, scalar("fill")) || Where(var("hide"), scalar("fill"), x);
  };
  const auto biased = [](const Pat& x) {
    return x + var("bias") + var("second_bias") || x + var("bias");
  };
  const Pat raw =
      maybe_scaled(MatMul(maybe_scaled(var("q"), "q"), maybe_scaled(var("kt"), "k")), "");
  const Pat first = filled(raw) || raw;
  const Pat scores = biased(first) || first || filled(biased(raw)).as("filled_last");
  const Pat weights = maybe_cast(Softmax(maybe_cast(scores)).with_any("axis").as("softmax"));
  return MatMul(maybe_dropout(Where(IsNaN(weights), 0.0, weights).as("guard") || weights),
                var("v"));
}

Rewrite attention(const Match& m) {
  if (m["q"]->dtype() == DType::float64) return decline("its scale would be kept in float32");
  check_casts(m, m["q"]->dtype());
  const int64_t rank = m.root().output()->type().rank();
  if (wrap_axis(m.node("softmax").attributes().as<attr::Axis>().axis, m["softmax"].rank()) !=
      m["softmax"].rank() - 1)
    return decline("its softmax is not over the keys");
  if (rank < 3 || rank > 4 || std::min({m["q"].rank(), m["kt"].rank(), m["v"].rank()}) != rank)
    return decline("q, k and v do not all have rank 3 or all rank 4");

  Attributes attributes = {{"scale", scale_in(m, "q") * scale_in(m, "k") * scale_in(m, "")},
                           {"fills_last", static_cast<bool>(m["filled_last"])},
                           {"guards_nan", static_cast<bool>(m["guard"])}};
  if (m["fill"]) attributes.set("fill", m.number("fill"));
  read_dropout(m, attributes);
  Exprs inputs = {m["q"],    transposed(m["kt"]), m["v"],
                  m["bias"], m["second_bias"],    m["hide"] ? emit("Not", {m["hide"]}) : m["keep"]};
  for (Expr& x : inputs) {
    if (x && rank == 3 && x.rank() == 3) x = unsqueeze(x, {1});
  }
  const Expr y = emit("FusedAttention", inputs, attributes);
  return rank == 3 ? emit("Squeeze", {y, y.ints({1})}) : y;
}

Pat fused(const Pat& q, const Pat& k, const Pat& v) {
  return op("FusedAttention",
            {q, k, v, maybe_var("bias"), maybe_var("second_bias"), maybe_var("keep")})
      .with_any_attributes()
      .as("fused");
}

/// The matched attention, to be changed and emitted again.
struct Revision {
  std::string op;
  Exprs x;
  Attributes attributes;

  explicit Revision(const Match& m)
      : op(m.node("fused").op()),
        x(m["fused"].builder()(m.node("fused").inputs())),
        attributes(m.node("fused").attributes()) {}
  Expr emitted() const { return emit(op, x, attributes); }
};

/// `split` with its heads side by side, or absent. That is most often what it was made from.
Expr before_splitting(Expr merged, Expr split) {
  if (splits_heads(merged.type(), split.type())) return merged;
  if (!split.type().shape) return {};
  const std::optional<Ints> heads = to_ints({split.type().dim(2), split.type().dim(3)});
  if (!heads || element_count(*heads) == 0 || !merged.type().shape || merged.rank() != 3 ||
      merged.type().dim(2) != element_count(*heads))
    return {};
  // Its batch is that of another input, as in a decoder's attention to an encoder.
  const Node& view = *split->producer();
  if (!view.is("Reshape")) return {};
  const Expr leading = slice(split.builder()(view.input(1)), 0, 0, 2);
  return emit("Reshape", {merged, concat({leading, split.ints({element_count(*heads)})})},
              view.attributes());
}

Rule take_split(const char* name, size_t slot) {
  std::vector<Pat> qkv = {var("q"), var("k"), var("v")};
  qkv[slot] = swapped_heads(view(var("merged"), "shape").as("split"));
  return {name, fused(qkv[0], qkv[1], qkv[2]), [slot](const Match& m) -> Rewrite {
            const Expr merged = before_splitting(m["merged"], m["split"]);
            if (!merged) return {};
            Revision revision(m);
            const char* count = slot == Attention::q ? "heads" : "kv_heads";
            const int64_t heads = m["split"].type().dim(2).value();
            if (revision.attributes.flag(count) && revision.attributes.integer(count) != heads)
              return {};
            revision.attributes.set(count, heads);
            revision.x[slot] = merged;
            return revision.emitted();
          }};
}

Rewrite take_merge(const Match& m) {
  Revision revision(m);
  if (!splits_heads(m.root().output()->type(), m["split"].type())) return {};
  revision.attributes.set("merges_heads", 1);
  return revision.emitted();
}

Rewrite take_scale(const Match& m) {
  Revision revision(m);
  if (!provably_same(m["q"].type(), revision.x[0].type())) return {};
  revision.x[0] = m["q"];
  revision.attributes.set("scale", revision.attributes.real("scale") * scale_in(m, ""));
  return revision.emitted();
}

Rewrite take_repeats(const Match& m) {
  Revision revision(m);
  const Dim heads = revision.x[0].rank() == 4 ? revision.x[0].type().dim(1)
                                              : revision.attributes.integer("heads");
  for (const auto& [slot, name] : {std::pair(Attention::k, "k"), {Attention::v, "v"}}) {
    const Expr x = m[name];
    if (x.rank() != 5 || x.type().dim(2) != 1 || !to_ints({heads, x.type().dim(1)})) return {};
    Shape shape = x.type().dims();
    shape[2] = heads / shape[1];
    const bool repeats =
        m[name + std::string(" copies")].type().shape == shape &&
        revision.x[slot].type().shape == Shape{shape[0], heads, shape[3], shape[4]};
    if (!repeats) return {};
    revision.x[slot] = emit("Squeeze", {x, x.ints({2})});
  }
  return revision.emitted();
}

Rewrite take_packed(const Match& m) {
  Revision revision(m);
  const Node& split = *revision.x[0]->producer();
  const Dim size = revision.x[0].type().dim(-1) / revision.attributes.integer("heads");
  const Dim width = size * revision.attributes.integer("kv_heads");
  if (split.outputs().size() != 3 || m["qkv"].rank() != 3 ||
      wrap_axis(split.attributes().as<attr::Axis>().axis, 3) != 2 || !size.is_static() ||
      revision.x[1].type().dim(2) != width || revision.x[2].type().dim(2) != width) {
    return {};
  }
  revision.x[0] = m["qkv"];
  revision.x[1] = revision.x[2] = {};
  return revision.emitted();
}

}  // namespace

Pass fused_attention() {
  const Pat q = var("q");
  const auto repeated = [](const std::string& n) {
    return view(Expand(var(n), var(n + " sizes")).as(n + " copies"), n + " shape");
  };
  const Pat part = op("Split", {var("qkv"), maybe_var("sizes")}).with_any("axis");
  std::vector<Rule> rules = layout_rules();
  rules.insert(rules.end(),
               {{"attention", spelled_out(), attention},
                {"shared_heads", fused(q, repeated("k"), repeated("v")), take_repeats},
                {"standard_shared_heads",
                 op("Attention", {q, repeated("k"), repeated("v"), maybe_var("mask")})
                     .with_any_attributes()
                     .as("fused"),
                 take_repeats},
                {"scaled_queries", fused(scaled(q, ""), var("k"), var("v")), take_scale},
                take_split("split_queries", Attention::q),
                take_split("split_keys", Attention::k),
                take_split("split_values", Attention::v),
                {"packed_projections", fused(part, part.output(1), part.output(2)), take_packed},
                {"merged_heads",
                 view(swapped_heads(fused(q, maybe_var("k"), maybe_var("v"))).as("split"), "shape"),
                 take_merge}});
  return rule_pass("fused_attention", "Fuse attention with its scale, masks, dropout and heads",
                   std::move(rules), raising_passes());
}

}  // namespace solder::passes
