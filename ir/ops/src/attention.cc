// FusedAttention, what it becomes in a plan, and the standard's Attention.
#include <cmath>

#include <algorithm>
#include "common.h"
#include "grad_op.h"
#include "heads.h"
#include "solder/ir/fused_ops.h"
#include "solder/ir/mask_cover.h"

namespace solder {

Attention Attention::of(const Attributes& a) {
  const Attention result{
      a.real("scale"),       a.real("fill"),          a.flag("fills_last"),
      a.flag("guards_nan"),  a.flag("merges_heads"),  a.integer("heads"),
      a.integer("kv_heads"), a.get_or("ratio", 0.0F), a.get_or<int64_t>("seed", 0)};
  if (!(result.ratio >= 0 && result.ratio < 1))
    fail("dropout ratio {} is not in [0, 1)", result.ratio);
  return result;
}

DType score_type(const Attributes& attention) {
  return static_cast<DType>(attention.get_or(kScoreType, static_cast<int64_t>(DType::float32)));
}

namespace ops {
namespace {

/// Each head of `x`, once for each head of `q` that shares it.
Expr shared_among(Expr x, Expr q) {
  const auto heads = to_ints({q.type().dim(1), x.type().dim(1)});
  if (!heads || (*heads)[0] <= (*heads)[1] || (*heads)[1] <= 1) return x;
  const Expr copies =
      emit("Expand", {unsqueeze(x, {2}), x.ints({(*heads)[0] / (*heads)[1], 1, 1})});
  return emit("Reshape", {copies, concat({x.ints({0, (*heads)[0]}), sizes_of(x, 2, 4)})});
}

struct Scored {
  Expr scores, v;
};

Scored score(const Attention& a, const Exprs& x, DType rounding = DType::float32) {
  Exprs qkv = {x[Attention::q], x[Attention::k], x[Attention::v]};
  if (!qkv[1] && !qkv[2]) {
    if (std::min(a.heads, a.kv_heads) < 1 || std::max(a.heads, a.kv_heads) > INT32_MAX)
      fail("it needs its numbers of heads");
    const int64_t size = qkv[0].type().dim(2).value() / (a.heads + 2 * a.kv_heads);
    qkv = split(qkv[0], 2, {a.heads * size, a.kv_heads * size, a.kv_heads * size});
  }
  const Expr q = by_head(qkv[0], a.heads);
  const Expr k = transposed(shared_among(by_head(qkv[1], a.kv_heads), q));
  // Unscaled 16-bit products could overflow, and the whole scale could underflow.
  const bool scales_first = is_half(q->dtype()) && a.scale > 0 && a.scale < 1;
  Expr scores =
      scales_first ? matmul(q * std::sqrt(a.scale), k * std::sqrt(a.scale)) : matmul(q, k);
  const Expr keep = x[Attention::keep];
  const Exprs biases = {x[Attention::bias], x[Attention::second_bias]};
  const auto is_float32 = [](Expr bias) { return bias && bias->dtype() == DType::float32; };
  const bool fill_fits =
      !std::isfinite(a.fill) || !is_half(q->dtype()) || std::abs(a.fill) <= largest(q->dtype());
  if (std::ranges::any_of(biases, is_float32) || (keep && !fill_fits)) scores = widened(scores);
  if (!scales_first && a.scale != 1) scores = scores * a.scale;
  if (keep && !a.fills_last) scores = where(keep, scores, scores.scalar(a.fill));
  for (const Expr& bias : biases) {
    if (!bias) continue;
    scores = scores + (is_float32(scores) ? widened(bias) : bias);
    if (is_half(rounding)) scores = cast(cast(scores, rounding), scores->dtype());
  }
  if (keep && a.fills_last) scores = where(keep, scores, scores.scalar(a.fill));
  if (scores.rank() != 4) fail("its scores are {}", scores.type());
  return {scores, shared_among(by_head(qkv[2], a.kv_heads), q)};
}

Expr guarded(const Attention& a, Expr weights) {
  return a.guards_nan ? where(emit("IsNaN", {weights}), weights.scalar(0), weights) : weights;
}

Expr attend(const Attention& a, Expr weights, Expr v) {
  const Expr y = matmul(cast(weights, v->dtype()), v);
  return a.merges_heads ? merged_heads(y) : y;
}

Exprs decompose_fused_attention(const Call& c) {
  const Attention a = Attention::of(c.attributes);
  const auto [scores, v] = score(a, c.x, score_type(c.attributes));
  const Expr weights = emit("Softmax", {scores});
  if (a.ratio == 0) return {attend(a, guarded(a, weights), v), weights};
  const Exprs dropped =
      emit("Dropout",
           {guarded(a, weights), v.literal(Tensor::scalar(DType::float32, a.ratio)),
            v.literal(Tensor::scalar(DType::boolean, 1))},
           {{"seed", a.stream}}, {true, true});
  return {attend(a, dropped[0], v), weights, dropped[1]};
}

// Differentiates what comes after the saved weights, and then what comes before them.
Exprs fused_attention_gradient(const GradCall& c) {
  const Attention a = Attention::of(c.attributes);
  Builder& builder = c.dy[0].builder();
  const auto [scores, v] = score(a, c.x);
  const std::vector<Node*> before = builder.added();
  const Expr weights = c.y[Attention::weights];
  Expr kept = guarded(a, weights);
  if (a.ratio != 0) kept = kept * cast(c.y[Attention::mask], kept->dtype()) * (1 / (1.0 - a.ratio));
  GradientTerms terms = {{attend(a, kept, v).value(), {c.dy[0]}}};
  const std::vector<Node*> after(builder.added().begin() + std::ssize(before),
                                 builder.added().end());
  backpropagate(builder, after, {weights.value(), v.value()}, terms);
  const Exprs softmax_input = {weights};  // Only its type is read.
  terms[scores.value()] =
      emit_grad("Softmax", {{softmax_input, {}, {true}}, {weights}, terms[weights.value()]});
  return input_gradients(c, before, terms);
}

// Its gradient is derived from this, so it draws the mask again. On Solder's devices, which alone
// run it, that is the same mask.
Exprs decompose_tiled_attention(const Call& c) {
  const Exprs all = decompose_fused_attention(c);
  if (c.wanted.size() <= Attention::statistics || !c.wanted[Attention::statistics])
    return {all[Attention::y]};
  const Expr scores = widened(c.x[0].builder()(all[Attention::weights]->producer()->input(0)));
  const Expr top = reduce("ReduceMax", scores, {-1}, true);
  return {all[Attention::y],
          concat({top, emit("Log", {reduce("ReduceSum", emit("Exp", {scores - top}), {-1}, true)})},
                 -1)};
}

// A cover only saves work, so to call every tile mixed is right.
Exprs decompose_mask_cover(const Call& c) {
  const Expr any = *std::ranges::find_if(c.x, &Expr::value);
  Expr covers = reshape(any.literal(Tensor::scalar(DType::uint8, static_cast<int>(Cover::mixed))),
                        {1, 1, 1, 1});
  for (const Expr& mask : c.x) {
    if (mask) covers = emit("Expand", {covers, emit("Shape", {mask})});
  }
  return {emit("Slice", {covers, any.ints({0, 0}), any.ints({INT64_MAX, INT64_MAX}),
                         any.ints({2, 3}), any.ints({kCoverTile, kCoverTile})})};
}

void register_tiled_attention(Registry& registry) {
  register_op(registry, {.name = "TiledAttention",
                         .since = OpDef::kNotStandard,
                         .inputs = {"q", "k?", "v?", "bias?", "second_bias?", "keep?", "cover?"},
                         .outputs = {"y", "statistics?"},
                         .defaults = registry.at<OpDef>("FusedAttention").defaults,
                         .infer =
                             [](const Signature& call) {
                               return infer_by_decomposing(call, decompose_tiled_attention, 2);
                             },
                         .decompose = decompose_tiled_attention,
                         .kind = OpKind::attention,
                         .is_for_plans = true});
  register_op(registry, {.name = "MaskCover",
                         .since = OpDef::kNotStandard,
                         .inputs = {"bias?", "second_bias?", "keep?"},
                         .defaults = Attributes::defaults<MaskFill>(),
                         .infer =
                             [](const Signature& call) {
                               if (call.inputs.empty()) fail("it has no mask");
                               return infer_by_decomposing(call, decompose_mask_cover, 1);
                             },
                         .decompose = decompose_mask_cover,
                         .differentiable = false,
                         .is_for_plans = true});
}

/// The standard op's masks, as one term to add to the scores. Absent if it has none.
Expr standard_bias(const Call& c, Expr q, Expr k) {
  Expr bias;
  const auto add = [&](Expr term) { bias = bias ? bias + term : term; };
  const auto hide_unless = [&](Expr is_seen) {
    return where(is_seen, q.scalar(0), q.scalar(-HUGE_VAL));
  };
  const Expr keys = positions(size_of(k, 2));
  if (Expr mask = c.x[3]) {
    mask = mask->dtype() == DType::boolean ? hide_unless(mask) : cast(mask, q->dtype());
    // A mask that is too short hides the rest.
    if (const auto sizes = to_ints({mask.type().dim(-1), k.type().dim(2)});
        sizes && (*sizes)[0] < (*sizes)[1])
      mask = emit("Pad", {mask, q.ints({0, (*sizes)[1] - (*sizes)[0]}), mask.scalar(-HUGE_VAL),
                          q.ints({-1})});
    add(mask);
  }
  const Expr lengths = c.x[6] ? along_axis(c.x[6], 0, 4) : Expr();
  if (c.attributes.as<attr::StandardAttention>().is_causal) {
    // The queries come after the past keys, or are the last of an external cache's.
    Expr queries = unsqueeze(positions(size_of(q, 2)), {1});
    if (c.x[4]) {
      queries = queries + size_of(c.x[4], 2);
    } else if (lengths) {
      queries = queries + (lengths - size_of(q, 2));
    }
    add(hide_unless(emit("LessOrEqual", {keys, queries})));
  }
  if (lengths) add(hide_unless(less(keys, lengths)));
  return bias;
}

Exprs decompose_attention(const Call& c) {
  const auto given = c.attributes.as<attr::StandardAttention>();
  const Expr q = by_head(c.x[0], given.q_num_heads.value_or(0));
  const auto with_past = [&](size_t now, size_t past) {
    const Expr x = by_head(c.x[now], given.kv_num_heads.value_or(0));
    return c.x[past] ? concat({c.x[past], x}, 2) : x;
  };
  const Expr k = with_past(1, 4);
  const Expr v = with_past(2, 5);
  const Expr bias = standard_bias(c, q, k);
  // A query that sees no key gives zeros. Its softmax is taken with no mask, so that no NaN gets
  // into a gradient.
  const Expr is_blind = c.x[3] || c.x[6]
                            ? equal(reduce("ReduceMax", bias, {-1}, true), bias.scalar(-HUGE_VAL))
                            : Expr();
  const auto zero_if_blind = [&](Expr x) { return is_blind ? where(is_blind, x.scalar(0), x) : x; };
  const Attention a{.scale = given.scale
                                 ? *given.scale
                                 : static_cast<float>(1 / std::sqrt(q.type().dim(3).value())),
                    .merges_heads = c.x[0].rank() == 3};
  const float cap = given.softcap;
  const bool shows_scores = c.wanted.size() > 3 && c.wanted[3];
  if (cap <= 0 && !shows_scores && !given.softmax_precision && q->dtype() == v->dtype()) {
    const Expr y =
        zero_if_blind(emit("FusedAttention", {q, k, v, zero_if_blind(bias)},
                           {{"scale", a.scale}, {"merges_heads", a.merges_heads && !is_blind}}));
    return {a.merges_heads && is_blind ? merged_heads(y) : y, k, v};
  }

  const auto [raw, shared_v] = score(a, {q, k, v, {}, {}, {}});
  const Expr capped = cap > 0 ? emit("Tanh", {raw / cap}) * cap : raw;
  const Expr biased = bias ? capped + bias : capped;
  const auto precision =
      static_cast<DType>(given.softmax_precision.value_or(static_cast<int64_t>(q->dtype())));
  const Expr weights =
      zero_if_blind(cast(emit("Softmax", {cast(zero_if_blind(biased), precision)}), q->dtype()));
  const Exprs stages = {raw, capped, biased, weights};
  return {cast(attend(a, weights, shared_v), q->dtype()), k, v,
          stages[wrap_axis(given.qk_matmul_output_mode, 4)]};
}

}  // namespace

void register_attention(Registry& registry) {
  register_op(registry, {.name = "FusedAttention",
                         .since = OpDef::kNotStandard,
                         .inputs = {"q", "k?", "v?", "bias?", "second_bias?", "keep?"},
                         .outputs = {"y", "weights?", "mask?"},
                         .defaults = {{"scale", 1.0},
                                      {"fill", 0.0},
                                      {"fills_last", 0},
                                      {"guards_nan", 0},
                                      {"merges_heads", 0},
                                      {"heads", 0},
                                      {"kv_heads", 0}},
                         .infer =
                             [](const Signature& call) {
                               if (const DType dtype = common_dtype(call, 0, Attention::v);
                                   !is_float(dtype))
                                 fail("it cannot take {}", dtype);
                               return infer_by_decomposing(call, decompose_fused_attention, 3);
                             },
                         .decompose = decompose_fused_attention,
                         .gradient = fused_attention_gradient,
                         .saved =
                             [](const Attributes& attributes) {
                               std::vector<size_t> slots = {Attention::weights};
                               if (Attention::of(attributes).ratio != 0)
                                 slots.push_back(Attention::mask);
                               return slots;
                             },
                         .streams = seeds_of_ratios,
                         .kind = OpKind::attention,
                         .precision = {.choice = kProducts.choice, .is_bounded = true}});
  register_tiled_attention(registry);
  register_composite(registry,
                     {.name = "Attention",
                      .since = 23,
                      .inputs = {"q", "k", "v", "mask?", "past_k?", "past_v?", "lengths?"},
                      .outputs = {"y", "all_k?", "all_v?", "scores?"},
                      .defaults = Attributes::defaults<attr::StandardAttention>(),
                      .decompose = decompose_attention,
                      .kind = OpKind::attention,
                      .precision = kDecomposesNarrow});
}

}  // namespace ops
}  // namespace solder
