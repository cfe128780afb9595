// gelu(x·w + b)        -> BiasGelu(x·w, b), or FastGelu for tanh's
// norm(x·w + b + skip) -> SkipLayerNormalization(x·w, skip, scale, shift, b), and the sum
// swish(x)             -> QuickGelu(x)
#include "fusion/stages.h"
#include "solder/ir/op_attributes.h"
#include "targets/spellings.h"

namespace solder::passes {
namespace {

Expr without_bias(const Match& m) {
  return m["linear"] ? emit("Linear", {m["x"], m["w"]}, m.node("linear").attributes()) : m["x"];
}

Rewrite bias_gelu(const Match& m) {
  const bool is_tanh = m.root().attributes().as<attr::Gelu>().approximate == "tanh";
  if (m["x"]->dtype() != DType::float32 || (!is_tanh && !m["b"]) || m["x"].rank() == 0) return {};
  return emit(is_tanh ? "FastGelu" : "BiasGelu", {without_bias(m), m["b"]});
}

Rewrite skip_norm(const Match& m) {
  Attributes read;
  read_residual(m, read);
  read_norm(m, read);
  if (m["sum"]->dtype() != DType::float32 || m["sum"].rank() != 3) return {};
  const bool is_rms = m.root().is("RMSNormalization");
  Exprs inputs = {without_bias(m), m["skip"], m["scale"], m["shift"], m["b"]};
  if (is_rms) inputs.erase(inputs.begin() + 3);
  const bool shares_sum = m["sum"]->uses().size() > 1;
  const Exprs results = emit(is_rms ? "SkipSimplifiedLayerNormalization" : "SkipLayerNormalization",
                             inputs, {{"epsilon", read.as<attr::Epsilon>().epsilon}},
                             shares_sum ? Slots{true, false, false, true} : Slots{true});
  Rewrite rewrite = results[0];
  if (shares_sum) rewrite.replacements.emplace_back(m["sum"].value(), results[3]);
  return rewrite;
}

Rewrite quick_gelu(const Match& m) {
  return m["x"]->dtype() == DType::float32 ? emit("QuickGelu", {m["x"]}, m.root().attributes())
                                           : Rewrite();
}

}  // namespace

Pass onnxruntime_fusions() {
  const Pat x = linear(var("x")) || var("x");
  return rule_pass("onnxruntime_fusions", "Use ONNX Runtime's own fused ops",
                   {{"gelu", Gelu(x).with_any("approximate"), bias_gelu},
                    {"skip_norm", norm((x + var("skip")).as("sum")), skip_norm},
                    {"swish", Swish(var("x")).with_any("alpha"), quick_gelu}});
}

}  // namespace solder::passes
