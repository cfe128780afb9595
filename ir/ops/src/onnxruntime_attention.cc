// ONNX Runtime's attentions with a cache, as its kernels for a CPU compute them.
#include <algorithm>
#include <cmath>

#include "heads.h"

namespace solder::ops {
namespace {

struct ProjectedAttention {
  int64_t num_heads = 0;
  float scale = 0;
  float mask_filter_value = -10000;
  bool unidirectional = false, do_rotary = false, past_present_share_buffer = false;
  Ints qkv_hidden_sizes;
  void each(auto field) {
    field.required("num_heads", num_heads);
    field("scale", scale);
    field("mask_filter_value", mask_filter_value);
    field("unidirectional", unidirectional);
    field("do_rotary", do_rotary);
    field("past_present_share_buffer", past_present_share_buffer);
    field("qkv_hidden_sizes", qkv_hidden_sizes);
  }
};

struct GroupQueryAttention {
  int64_t num_heads = 0, kv_num_heads = 0;
  float scale = 0, softcap = 0;
  int64_t local_window_size = -1, smooth_softmax = -1;
  bool do_rotary = false, rotary_interleaved = false;
  void each(auto field) {
    field.required("num_heads", num_heads);
    field.required("kv_num_heads", kv_num_heads);
    field("scale", scale);
    field("softcap", softcap);
    field("local_window_size", local_window_size);
    field("smooth_softmax", smooth_softmax);
    field("do_rotary", do_rotary);
    field("rotary_interleaved", rotary_interleaved);
  }
};

float scale_or_usual(float given, Expr q) {
  return given != 0 ? given : static_cast<float>(1 / std::sqrt(q.type().dim(3).value()));
}

/// Whether each key is seen, to broadcast against the scores.
Expr unmasked_keys(Expr mask, Expr k) {
  if (mask.rank() == 2 || mask.rank() == 3)
    return unsqueeze(less(mask.scalar(0), mask), axis_range(1, 5 - mask.rank()));
  if (mask.rank() != 1) fail("a mask of {} axes is not supported", mask.rank());
  // Where each row's keys end, and perhaps then where they start.
  const Expr batch = sizes_of(k, 0, 1);
  const Expr rows = emit("Reshape", {cast(mask, DType::int64), concat({k.ints({-1}), batch})});
  const Expr bounds = concat({rows, rows * 0});
  const auto bound = [&](int64_t i) { return reshape(slice(bounds, 0, i, i + 1), {-1, 1, 1, 1}); };
  const Expr keys = positions(size_of(k, 2));
  return both(less(keys, bound(0)), emit("LessOrEqual", {bound(1), keys}));
}

Exprs decompose_projected_attention(const Call& c) {
  const auto a = c.attributes.as<ProjectedAttention>();
  if (a.do_rotary) fail("'do_rotary' is not supported");
  if (a.past_present_share_buffer) fail("'past_present_share_buffer' is not supported");
  const Expr mask = c.x[3], past = c.x[4];
  const Ints widths =
      a.qkv_hidden_sizes.empty() ? Ints(3, c.x[1].type().dim(1).value() / 3) : a.qkv_hidden_sizes;
  if (widths.size() != 3) fail("'qkv_hidden_sizes' must have three sizes");
  Exprs qkv = split(emit("Linear", {c.x[0], c.x[1], c.x[2]}), 2, widths);
  for (int64_t i = 0; i < 3; ++i) {
    qkv[i] = by_head(qkv[i], a.num_heads);
    if (past && i > 0)
      qkv[i] = concat({emit("Squeeze", {slice(past, 0, i - 1, i), past.ints({0})}), qkv[i]}, 2);
  }
  const Expr q = qkv[0], k = qkv[1], v = qkv[2];
  const Expr padding =
      mask ? where(unmasked_keys(mask, k), q.scalar(0), q.scalar(a.mask_filter_value)) : Expr();
  Expr is_seen;
  if (a.unidirectional) {
    const Expr queries = positions(size_of(q, 2)) + (size_of(k, 2) - size_of(q, 2));
    is_seen = emit("LessOrEqual", {positions(size_of(k, 2)), unsqueeze(queries, {1})});
  }
  const Expr y =
      emit("FusedAttention", {q, k, v, padding, c.x[5], is_seen},
           {{"scale", scale_or_usual(a.scale, q)}, {"fill", -HUGE_VAL}, {"merges_heads", 1}});
  if (!c.wanted[1] || widths[1] != widths[2]) return {y};
  return {y, concat({unsqueeze(k, {0}), unsqueeze(v, {0})})};
}

/// The cache is as long as the longest row, or as it was. Each row of the batch fills it from the
/// start: with the past that counts, the new keys, and zeros.
class GroupedQueries {
 public:
  explicit GroupedQueries(const Call& c)
      : x_(c.x),
        a_(c.attributes.as<GroupQueryAttention>()),
        count_(size_of(x_[0], 1)),
        lengths_(reshape(cast(x_[5], DType::int64), {-1, 1}) + 1) {
    const Expr total = reshape(cast(x_[total_length], DType::int64), {});
    is_prompt_ = equal(count_, total);
    // A prompt is padded at its end.
    starts_ = where(is_prompt_, total.scalar(0), lengths_ - count_);
    places_ = positions(x_[past_k] ? emit("Max", {total, size_of(x_[past_k], 2)}) : total);
    queries_ = starts_ + positions(count_);
  }

  Exprs results() const {
    const Exprs qkv = heads();
    const Expr q = turned(qkv[0]);
    const Exprs caches = {cache(turned(qkv[1]), x_[past_k]), cache(qkv[2], x_[past_v])};
    Exprs operands = {q, caches[0], caches[1], bias(q)};
    if (x_[sinks] || a_.smooth_softmax == 1) add_sink(operands);
    const Expr y = emit("Attention", operands,
                        {{"scale", scale_or_usual(a_.scale, q)}, {"softcap", a_.softcap}});
    return {merged_heads(y), caches[0], caches[1]};
  }

 private:
  // NOLINTNEXTLINE(performance-enum-size): these index a vector.
  enum Input : size_t { past_k = 3, past_v, total_length = 6, cos, sin, ids, added, sinks };

  Exprs heads() const {
    if (std::min(a_.num_heads, a_.kv_num_heads) < 1 || a_.num_heads > INT32_MAX ||
        a_.num_heads % a_.kv_num_heads != 0)
      fail("{} heads cannot share {}", a_.num_heads, a_.kv_num_heads);
    if (x_[1] || x_[2])
      return {by_head(x_[0], a_.num_heads), by_head(x_[1], a_.kv_num_heads),
              by_head(x_[2], a_.kv_num_heads)};
    return split(by_head(x_[0], a_.num_heads + 2 * a_.kv_num_heads), 1,
                 {a_.num_heads, a_.kv_num_heads, a_.kv_num_heads});
  }

  Expr turned(Expr x) const {
    if (!a_.do_rotary) return x;
    Expr at = queries_;
    if (const Expr given = x_[ids])
      at = where(is_prompt_, slice(flat(given), 0, 0, 1) + queries_, given);
    return emit("RotaryEmbedding", {x, x_[cos], x_[sin], at},
                {{"interleaved", a_.rotary_interleaved},
                 {"rotary_embedding_dim", 2 * x_[cos].type().dim(1).value()}});
  }

  static Expr with_a_row_of_zeros(Expr x) {
    return emit("Pad", {x, x.ints({0, 0, 0, 0, 0, 0, 1, 0})});
  }

  Expr cache(Expr fresh, Expr past) const {
    const Expr held = past ? size_of(past, 2) : count_.scalar(0);
    const Expr rows = with_a_row_of_zeros(past ? concat({past, fresh}, 2) : fresh);
    const Expr at =
        where(less(places_, starts_), places_, held + emit("Min", {places_ - starts_, count_}));
    const Expr fits =
        both(is_within(starts_, held + 1), is_within(lengths_ - 1, size_of(places_, 0)));
    const Expr by_heads = emit("Expand", {unsqueeze(index_if(fits, at), {1, 3}),
                                          concat({sizes_of(fresh, 0, 2), at.ints({1, 1})})});
    return emit("GatherND", {rows, by_heads}, {{"batch_dims", 2}});
  }

  Expr bias(Expr q) const {
    const Expr distance = unsqueeze(queries_, {1, 3}) - places_;
    const Expr window =
        a_.local_window_size >= 0 ? q.ints({a_.local_window_size}) : size_of(places_, 0);
    Expr term = q.scalar(0);
    if (const Expr given = x_[added])
      term = emit("Gather", {given, emit("Min", {places_, size_of(given, 3) - 1})}, {{"axis", 3}});
    return where(both(is_within(distance, window), less(places_, unsqueeze(lengths_, {1, 3}))),
                 term, q.scalar(-HUGE_VAL));
  }

  /// A further key, which takes a share of the softmax and has no value.
  void add_sink(Exprs& operands) const {
    for (const size_t i : {1, 2}) operands[i] = with_a_row_of_zeros(operands[i]);
    const Expr q = operands[0];
    const auto spread = [&](Expr x) {
      return emit("Expand", {x, concat({sizes_of(q, 0, 3), q.ints({1})})});
    };
    const Expr score = x_[sinks] ? along_axis(x_[sinks], 1, 4) : q.scalar(0);
    operands[3] = concat({spread(operands[3]), spread(score)}, 3);
  }

  const Exprs& x_;
  GroupQueryAttention a_;
  Expr count_;      // Of queries in a row.
  Expr lengths_;    // [batch, 1]: the keys that count, old and new.
  Expr is_prompt_;  // Whether there is no past.
  Expr starts_;     // [batch, 1]: the place of the first new key.
  Expr places_;     // Of the cache.
  Expr queries_;    // [batch, count]: their places.
};

}  // namespace

void register_onnxruntime_attention(Registry& registry) {
  register_composite(registry, {.name = "com.microsoft.Attention",
                                .domain = "com.microsoft",
                                .inputs = {"x", "w", "b?", "mask?", "past?", "bias?", "length?"},
                                .outputs = {"y", "present?"},
                                .decompose = decompose_projected_attention,
                                .differentiable = false});
  register_composite(
      registry, {.name = "GroupQueryAttention",
                 .domain = "com.microsoft",
                 .inputs = {"q", "k?", "v?", "past_k?", "past_v?", "last_keys", "length", "cos?",
                            "sin?", "positions?", "bias?", "sinks?"},
                 .outputs = {"y", "all_k?", "all_v?"},
                 .decompose = [](const Call& c) { return GroupedQueries(c).results(); },
                 .static_inputs = {6},
                 .differentiable = false});
}

}  // namespace solder::ops
