#include "fusion/stages.h"

namespace solder::passes {

Pat linear(const Pat& x, const std::string& n) {
  return Linear(x, var("w" + n), maybe_var("b" + n)).with_any("transposed").as("linear" + n);
}

Pat maybe_dropout(const Pat& x, const std::string& n) {
  return Dropout(x, maybe_var("ratio" + n), 1).with_any("seed").as("dropout" + n) || x;
}

Pat activation(const Pat& x) {
  return (Relu(x) || Gelu(x).with_any("approximate")).as("activation");
}

Pat norm(const Pat& x) {
  return LayerNormalization(x, var("scale"), maybe_var("shift"))
      .with_any("axis")
      .with_any("epsilon")
      .as("norm");
}

void read_stage(const Match& m, Attributes& attributes, const std::string& n) {
  attributes.set("transposed" + n, m.node("linear" + n).attributes().flag("transposed"));
  if (!m["dropout" + n]) return;
  const double ratio = m["ratio" + n] ? m.number("ratio" + n) : 0.5;
  if (round_to(DType::float32, ratio) != ratio) fail("its dropout ratio does not fit float32");
  if (ratio == 0) return;
  attributes.set("ratio" + n, ratio);
  attributes.set("seed" + n, m.node("dropout" + n).attributes().integer("seed"));
}

void read_activation(const Match& m, Attributes& attributes) {
  const Node& node = m.node("activation");
  const bool tanh = node.is("Gelu") && node.attributes().text("approximate") == "tanh";
  attributes.set("activation", node.is("Relu") ? "relu" : (tanh ? "gelu_tanh" : "gelu"));
}

void read_norm(const Match& m, Attributes& attributes) {
  const Attributes& given = m.node("norm").attributes();
  const Type& y = m["norm"].type();
  if (wrap_axis(given.integer("axis"), y.rank()) != y.rank() - 1)
    fail("its norm spans more than the last axis");
  for (const char* name : {"scale", "shift"}) {
    if (m[name] && m[name].type().shape != Shape{y.dim(-1)})
      fail("its norm's {} is {}, not one value a column", name, m[name].type());
  }
  attributes.set("epsilon", given.real("epsilon"));
}

void check_residual(const Match& m) {
  const Type& a = m.node("sum").input(0)->type();
  const Type& b = m.node("sum").input(1)->type();
  if (!provably_same(a, b)) fail("its residual adds {} and {}, which may broadcast", a, b);
}

std::vector<std::string> raising_passes() {
  return {"inference_dropout", "raise_linear", "raise_gelu", "raise_layer_norm"};
}

}  // namespace solder::passes
