// The ops of ONNX Runtime's own domain that Solder writes, defined so that it can verify them.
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
}

}  // namespace solder::ops
