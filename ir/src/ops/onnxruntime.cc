// The ops of ONNX Runtime's own domain that Solder writes, defined so that it can verify them.
#include <cmath>

#include "ops/common.h"

namespace solder::ops {
namespace {

Expr plus(Expr x, Expr bias) { return bias ? x + bias : x; }

Types infer_skip_norm(const Signature& call) {
  const Type y = call[0].without_contents();
  return {y, {DType::float32}, {DType::float32}, y};
}

Exprs skip_norm(const Call& c, const char* norm, Expr shift, Expr bias) {
  const Expr sum = plus(c.x[0] + c.x[1], bias);
  return {
      emit(norm, {sum, c.x[2], shift}, {{"epsilon", c.attributes.real("epsilon")}}), {}, {}, sum};
}

Exprs decompose_multi_head_attention(const Call& c) {
  if (c.x[3] || c.x[4] || c.attributes.flag("unidirectional") || c.x[0].rank() != 3 || !c.x[1] ||
      !c.x[2])
    fail("that form of it is not supported");
  const int64_t heads = c.attributes.integer("num_heads");
  float scale = c.attributes.real("scale");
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
       .decompose = [](const Call& c) {
         return skip_norm(c, "LayerNormalization", c.x[3], c.x[4]);
       }});
  add({.name = "SkipSimplifiedLayerNormalization",
       .inputs = {"x", "skip", "scale", "b?"},
       .outputs = skip_outputs,
       .defaults = {{"epsilon", 1e-12}},
       .infer = infer_skip_norm,
       .decompose = [](const Call& c) { return skip_norm(c, "RMSNormalization", {}, c.x[3]); }});
  add({.name = "MultiHeadAttention",
       .inputs = {"q", "k?", "v?", "b?", "padding?", "bias?"},
       .defaults = {{"scale", 0.0}, {"unidirectional", 0}},
       .infer =
           [](const Signature& call) {
             return infer_by_decomposing(call, decompose_multi_head_attention, 1);
           },
       .decompose = decompose_multi_head_attention});
}

}  // namespace solder::ops
