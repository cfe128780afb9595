// The ops that ONNX Runtime's own tools write. Solder writes some of them too.
#include <cmath>

#include "common.h"

namespace solder::ops {
namespace {

Expr plus(Expr x, Expr bias) { return bias ? x + bias : x; }

Types infer_skip_norm(const Signature& call) {
  const Type y = call[0].without_contents();
  Type statistic{DType::float32, y.shape};
  if (y.shape) statistic.shape->at(wrap_axis(-1, y.rank())) = 1;
  return {y, statistic, statistic, y};
}

Attributes epsilon_of(const Call& c) {
  return {{"epsilon", c.attributes.as<attr::Epsilon>().epsilon}};
}

Exprs decompose_skip_layer_norm(const Call& c) {
  const Expr sum = plus(c.x[0] + c.x[1], c.x[4]);
  Exprs results = emit("LayerNormalization", {sum, c.x[2], c.x[3]}, epsilon_of(c),
                       {true, c.wanted[1], c.wanted[2]});
  results.resize(3);
  results.push_back(sum);
  return results;
}

// It subtracts no mean, and reports 0 for that.
Exprs decompose_skip_rms_norm(const Call& c) {
  const Expr sum = plus(c.x[0] + c.x[1], c.x[3]);
  const Expr wide = cast(sum, DType::float32);
  const Expr squares = reduce("ReduceMean", wide * wide, {-1}, true);
  return {emit("RMSNormalization", {sum, c.x[2]}, epsilon_of(c)), full_like(squares, 0),
          1 / emit("Sqrt", {squares + c.attributes.as<attr::Epsilon>().epsilon}), sum};
}

Exprs decompose_simplified_norm(const Call& c) {
  const int64_t axis = wrap_axis(c.attributes.as<attr::Axis>().axis, c.x[0].rank());
  const Expr x = widened(c.x[0]);
  const Expr squares = reduce("ReduceMean", x * x, axis_range(axis, x.rank()), true);
  const Expr inverse = 1 / emit("Sqrt", {squares + c.attributes.as<attr::Epsilon>().epsilon});
  return {emit("RMSNormalization", c.x, c.attributes),
          cast(inverse, dtype_attribute(c.attributes, "stash_type", DType::float32))};
}

Exprs decompose_embeddings(const Call& c) {
  const Expr ids = c.x[0], mask = c.x[7];
  const Expr places = c.x[8] ? c.x[8] : positions(size_of(ids, 1));
  Expr sum = emit("Gather", {c.x[2], ids}) + emit("Gather", {c.x[3], places});
  if (c.x[1]) sum = sum + emit("Gather", {c.x[4], c.x[1]});
  const Expr is_seen = mask ? cast(equal(mask, mask.scalar(1)), DType::int32) : ids * 0;
  return {emit("LayerNormalization", {sum, c.x[5], c.x[6]}, epsilon_of(c)),
          reduce("ReduceSum", is_seen, {1}, false), sum};
}

Exprs decompose_runtime_rotary(const Call& c) {
  const Attributes& a = c.attributes;
  if (a.get_or<int64_t>("is_packed_batching", 0) != 0) fail("packed batches are not supported");
  const Expr x = c.x[0];
  const int64_t turned = 2 * c.x[2].type().dim(1).value();
  auto heads = a.get_or<int64_t>("num_heads", 0);
  if (heads == 0 && x.rank() == 3) heads = (x.type().dim(2) / turned).value();
  // One number is the position of the first step.
  const Expr places =
      c.x[1].rank() == 2 ? c.x[1] : c.x[1] + unsqueeze(positions(size_of(x, -2)), {0});
  const auto given = a.get_or<int64_t>("rotary_embedding_dim", 0);
  return {emit("RotaryEmbedding", {x, c.x[2], c.x[3], places},
               {{"interleaved", a.get_or<int64_t>("interleaved", 0)},
                {"num_heads", heads},
                {"rotary_embedding_dim", given != 0 ? given : turned}})};
}

Exprs decompose_multi_head_attention(const Call& c) {
  auto [heads, scale, is_unidirectional] = c.attributes.as<attr::MultiHeadAttention>();
  if (c.x[3] || c.x[4] || is_unidirectional || c.x[0].rank() != 3 || !c.x[1] || !c.x[2])
    fail("that form of it is not supported");
  if (scale == 0) scale = static_cast<float>(1 / std::sqrt((c.x[0].type().dim(2) / heads).value()));
  return {emit("FusedAttention", {c.x[0], c.x[1], c.x[2], c.x[5]},
               {{"scale", scale}, {"heads", heads}, {"kv_heads", heads}, {"merges_heads", 1}})};
}

}  // namespace

void register_onnxruntime(Registry& registry) {
  const auto add = [&](OpDef def) {
    def.domain = "com.microsoft";
    def.differentiable = false;
    if (!def.infer) def.infer = like_input;
    register_op(registry, std::move(def));
  };
  add({.name = "com.microsoft.RotaryEmbedding",
       .inputs = {"x", "positions", "cos", "sin"},
       .decompose = decompose_runtime_rotary});
  add({.name = "BiasGelu", .inputs = {"x", "b"}, .decompose = [](const Call& c) {
         return Exprs{emit("Gelu", {c.x[0] + c.x[1]})};
       }});
  add({.name = "FastGelu", .inputs = {"x", "b?"}, .decompose = [](const Call& c) {
         return Exprs{emit("Gelu", {plus(c.x[0], c.x[1])}, {{"approximate", "tanh"}})};
       }});
  add({.name = "QuickGelu", .defaults = {{"alpha", 1.702}}, .decompose = [](const Call& c) {
         return Exprs{emit("Swish", c.x, c.attributes)};
       }});
  const std::vector<std::string> skip_outputs = {"y", "mean?", "inverse_deviation?", "sum?"};
  add({.name = "SkipLayerNormalization",
       .inputs = {"x", "skip", "scale", "shift?", "b?"},
       .outputs = skip_outputs,
       .defaults = {{"epsilon", 1e-12}},
       .infer = infer_skip_norm,
       .decompose = decompose_skip_layer_norm});
  add({.name = "SkipSimplifiedLayerNormalization",
       .inputs = {"x", "skip", "scale", "b?"},
       .outputs = skip_outputs,
       .defaults = {{"epsilon", 1e-12}},
       .infer = infer_skip_norm,
       .decompose = decompose_skip_rms_norm});
  add({.name = "MultiHeadAttention",
       .inputs = {"q", "k?", "v?", "b?", "padding?", "bias?"},
       .defaults = Attributes::defaults<attr::MultiHeadAttention>(),
       .infer =
           [](const Signature& call) {
             return infer_by_decomposing(call, decompose_multi_head_attention, 1);
           },
       .decompose = decompose_multi_head_attention});
  register_composite(registry, {.name = "EmbedLayerNormalization",
                                .domain = "com.microsoft",
                                .inputs = {"ids", "segments?", "words", "places", "kinds?", "scale",
                                           "shift", "mask?", "positions?"},
                                .outputs = {"y", "lengths?", "sum?"},
                                .defaults = {{"epsilon", 1e-12}},
                                .decompose = decompose_embeddings,
                                .differentiable = false});
  // No opset has it, but ONNX Runtime writes it in the standard domain.
  register_composite(registry, {.name = "SimplifiedLayerNormalization",
                                .inputs = {"x", "scale"},
                                .outputs = {"y", "inverse_deviation?"},
                                .defaults = Attributes::defaults<attr::LayerNorm>(),
                                .decompose = decompose_simplified_norm,
                                .differentiable = false});
}

}  // namespace solder::ops
