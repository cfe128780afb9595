#include "fusion/stages.h"

#include <algorithm>

#include "solder/ir/op_attributes.h"
#include "solder/ir/op_geometry.h"

namespace solder::passes {
namespace {

/// Which half of the last axis a Split or a Slice gives in `half`. Throws if it is neither.
int64_t half_index(const Value& half) {
  const Node& node = *half.producer();
  const Type& whole = node.input(0)->type();
  Type expected = whole.without_contents();
  const int64_t width = whole.dim(-1).value();
  expected.shape->back() = width / 2;
  if (width > 0 && width % 2 == 0 && provably_same(half.type(), expected)) {
    if (node.is("Split") && node.outputs().size() == 2) return static_cast<int64_t>(half.slot());
    const std::optional<Ints> starts =
        node.is("Slice") ? node.input(1)->type().ints() : std::nullopt;
    if (starts && starts->size() == 1 &&
        (!node.input(4) || node.input(4)->type().ints() == Ints{1})) {
      if (starts->front() == 0) return 0;
      if (std::abs(starts->front()) == width / 2) return 1;
    }
  }
  fail("{} is not one half of {}", half, *node.input(0));
}

}  // namespace

Pat linear(const Pat& x, const std::string& n) {
  return Linear(x, var("w" + n), maybe_var("b" + n)).with_any("transposed").as("linear" + n);
}

Pat maybe_dropout(const Pat& x, const std::string& n) {
  return Dropout(x, maybe_var("ratio" + n), 1).with_any("seed").as("dropout" + n) || x;
}

Pat activation(const Pat& x) {
  return (Relu(x) || Gelu(x).with_any("approximate") || Swish(x).with_any("alpha"))
      .as("activation");
}

Pat expansion(const Pat& x, const std::string& n) {
  const Pat z = linear(x, n);
  const Pat split = op("Split", {z, maybe_var("sizes")}).with_any("axis");
  const auto half = [&](const std::string& name) {
    const Pat cut = op("Slice", {z, var(name + " start"), var(name + " end"), var(name + " axis"),
                                 maybe_var(name + " step")});
    return (split || split.output(1) || cut).as(name);
  };
  return activation(z) * linear(x, "_gate") || activation(half("active")) * half("gate") ||
         activation(z);
}

Pat residual_sum(const Pat& branch, const Pat& residual) {
  return ((branch * scalar("branch_scale") || branch) +
          (residual * scalar("residual_scale") || residual))
      .as("sum");
}

Pat norm(const Pat& x) {
  const Pat scale = var("scale");
  return (LayerNormalization(x, scale, maybe_var("shift")).with_any("axis").with_any("epsilon") ||
          RMSNormalization(x, scale).with_any("axis").with_any("epsilon"))
      .as("norm");
}

void read_stage(const Match& m, Attributes& attributes, const std::string& n) {
  attributes.set("transposed" + n, m.node("linear" + n).attributes().as<attr::Linear>().transposed);
  read_dropout(m, attributes, n);
}

void read_dropout(const Match& m, Attributes& attributes, const std::string& n) {
  if (!m["dropout" + n]) return;
  const float ratio = m["ratio" + n] ? as_float32(m, "ratio" + n) : 0.5F;
  if (ratio == 0) return;
  attributes.set("ratio" + n, ratio);
  attributes.set("seed" + n, m.node("dropout" + n).attributes().as<attr::Dropout>().seed);
}

void read_activation(const Node& node, Attributes& attributes) {
  const bool tanh = node.is("Gelu") && node.attributes().as<attr::Gelu>().approximate == "tanh";
  attributes.set("activation", node.is("Relu") ? "relu" : (tanh ? "gelu_tanh" : "gelu"));
  if (!node.is("Swish")) return;
  attributes.set("activation", "swish");
  attributes.set("alpha", node.attributes().as<attr::Swish>().alpha);
}

Exprs read_expansion(const Match& m, Attributes& attributes, const std::string& n) {
  read_stage(m, attributes, n);
  read_activation(m.node("activation"), attributes);
  if (m["gate"]) {
    const int64_t gate = half_index(*m["gate"].value());
    if (gate == half_index(*m["active"].value())) fail("it multiplies one half by itself");
    attributes.set("gate", gate == 0 ? "first" : "second");
  }
  if (!m["linear_gate"]) return {m["w" + n], m["b" + n]};
  const std::vector linears = {&m.node("linear" + n), &m.node("linear_gate")};
  if (linears[0] == linears[1] || width_of(*linears[0]) != width_of(*linears[1]))
    fail("its gate is not a second layer of the same width");
  attributes.set("gate", "second");
  return side_by_side(m["w" + n].builder(), linears);
}

void read_norm(const Match& m, Attributes& attributes) {
  const Attributes& given = m.node("norm").attributes();
  const Type& y = m["norm"].type();
  if (wrap_axis(given.as<attr::Axis>().axis, y.rank()) != y.rank() - 1)
    fail("its norm spans more than the last axis");
  for (const char* name : {"scale", "shift"}) {
    if (m[name] && m[name].type().shape != Shape{y.dim(-1)})
      fail("its norm's {} is {}, not one value a column", name, m[name].type());
  }
  attributes.set("epsilon", given.as<attr::Epsilon>().epsilon);
  if (m.node("norm").is("RMSNormalization")) attributes.set("norm_kind", "rms");
}

void read_residual(const Match& m, Attributes& attributes) {
  const Type& a = m.node("sum").input(0)->type();
  const Type& b = m.node("sum").input(1)->type();
  if (!provably_same(a, b)) fail("its residual adds {} and {}, which may broadcast", a, b);
  read_residual_scales(m, attributes);
}

void read_residual_scales(const Match& m, Attributes& attributes) {
  for (const char* name : {"branch_scale", "residual_scale"}) {
    if (m[name]) attributes.set(name, as_float32(m, name));
  }
}

int64_t width_of(const Node& linear) {
  return linear.input(1)
      ->type()
      .dim(linear.attributes().as<attr::Linear>().transposed ? 0 : 1)
      .value();
}

Exprs side_by_side(Builder& builder, const std::vector<const Node*>& linears) {
  const bool is_transposed = linears[0]->attributes().as<attr::Linear>().transposed;
  const bool has_bias =
      std::ranges::any_of(linears, [](const Node* linear) { return linear->input(2); });
  Exprs weights;
  Exprs biases;
  for (const Node* linear : linears) {
    const Expr w = builder(linear->input(1));
    weights.push_back(
        linear->attributes().as<attr::Linear>().transposed == is_transposed ? w : transposed(w));
    biases.push_back(builder(linear->input(2)));
    if (has_bias && !biases.back())
      biases.back() = w.literal(Tensor(w->dtype(), {width_of(*linear)}));
  }
  Exprs merged = {concat(weights, is_transposed ? 0 : 1), has_bias ? concat(biases) : Expr()};
  // Users can still tell the layers by their names once these are folded.
  for (size_t i = 0; i < merged.size() && merged[i] && linears.size() > 1; ++i) {
    std::vector<std::string> names;
    for (const Node* linear : linears)
      names.push_back(linear->input(i + 1) ? linear->input(i + 1)->name() : "");
    std::erase(names, "");
    builder.graph().rename(merged[i].value(), join(names, "+"));
  }
  return merged;
}

Pat swapped_heads(const Pat& x) { return Transpose(x).with("perm", Ints{0, 2, 1, 3}); }

bool splits_heads(const Type& merged, const Type& split) {
  return merged.shape && split.shape && split.dim(2).is_static() && split.dim(3).is_static() &&
         split.dim(2) != 0 && split.dim(3) != 0 &&
         merged.dims() == Shape{split.dim(0), split.dim(1), split.dim(2) * split.dim(3)};
}

std::vector<std::string> raising_passes() {
  return {"inference_dropout", "hoist_reshapes", "raise_layer_norm", "raise_rms_norm"};
}

}  // namespace solder::passes
