// FusedFeedForward and its parts. See solder/ir/fused_ops.h.
#include <algorithm>

#include "common.h"
#include "solder/ir/fused_ops.h"
#include "solder/ir/scaling.h"

namespace solder {
namespace {

template <class Enum>
Enum choice(const Attributes& attributes, const char* name, const std::vector<std::string>& words) {
  const auto found = std::ranges::find(words, attributes.text(name));
  if (found == words.end()) fail("its {} must be one of {}", name, join(words));
  return static_cast<Enum>(found - words.begin());
}

/// A stage has dropout if it has a ratio. Its attributes end in `suffix`.
Block::Stage read_stage(const Attributes& attributes, size_t weight, const std::string& suffix,
                        size_t scalings, size_t next_scalings) {
  Block::Stage stage{weight, weight + 1, attributes.flag("transposed" + suffix),
                     attributes.has("ratio" + suffix)};
  stage.scalings = scalings;
  stage.next_scalings = next_scalings;
  if (!stage.drops) return stage;
  stage.ratio = attributes.real("ratio" + suffix);
  if (!(stage.ratio >= 0 && stage.ratio < 1))
    fail("dropout ratio {} is not in [0, 1)", stage.ratio);
  if (attributes.has("seed" + suffix)) stage.stream = attributes.integer("seed" + suffix);
  return stage;
}

}  // namespace

Activation activation_in(const Attributes& attributes) {
  return {choice<Activation::Kind>(attributes, "activation",
                                   {"none", "relu", "gelu", "gelu_tanh", "swish"}),
          attributes.real("alpha")};
}

bool Block::describes(std::string_view op) {
  return op == "Linear" || op == "Fp8Linear" ||
         (!op.ends_with("Grad") && (op == "FusedFeedForward" || op.starts_with("FusedLinear")));
}

Block Block::of(std::string_view op, const Attributes& attributes) {
  Block block;
  if (op.ends_with("Linear")) {
    block.project = {1, 2, attributes.flag("transposed")};
    block.project.scalings = 3;
    block.project.next_scalings = 1;
    return block;
  }
  if (!op.starts_with("FusedLinearResidual")) {
    block.activation = activation_in(attributes);
    block.gate = choice<Gate>(attributes, "gate", {"none", "first", "second"});
  }
  if (op == "FusedLinearActivation") {
    block.expand = read_stage(attributes, 1, "", 3, 2);
    block.slope = 1;
    return block;
  }
  block.branch_scale = attributes.real("branch_scale");
  block.residual_scale = attributes.real("residual_scale");
  if (op != "FusedLinearResidual") {
    block.epsilon = attributes.real("epsilon");
    block.centres = choice<int>(attributes, "norm_kind", {"layer", "rms"}) == 0;
  }
  if (op != "FusedFeedForward") {
    const bool has_norm = op != "FusedLinearResidual";
    block.project = read_stage(attributes, 1, "", has_norm ? 6 : 4, has_norm ? 3 : 2);
    block.norm = has_norm ? NormPlace::post : NormPlace::none;
    block.residual = 3;
    block.scale = 4;
    block.shift = 5;
    block.mask = 1;
    block.inner = 2;
  } else {
    block.expand = read_stage(attributes, 1, "1", 7, 5);
    block.project = read_stage(attributes, 3, "2", 10, 7);
    block.norm = choice<NormPlace>(attributes, "norm", {"none", "pre", "post"});
    block.residual = attributes.flag("residual") ? 0 : kNone;
    block.scale = 5;
    block.shift = 6;
    block.hidden = 1;
    block.slope = 2;
    block.mask = 3;
    block.inner = 4;
  }
  if (!block.project.drops) block.mask = kNone;
  if (block.norm == NormPlace::none) block.inner = block.scale = block.shift = kNone;
  return block;
}

namespace ops {
namespace {

constexpr size_t kNone = Block::kNone;

template <class T>
T at(const std::vector<T>& list, size_t slot) {
  return slot < list.size() ? list[slot] : T{};
}

template <class T>
void put(std::vector<T>& list, size_t slot, T item) {
  if (slot != kNone) list[slot] = std::move(item);
}

Types infer_block(const Block& block, const Signature& call, size_t outputs) {
  const size_t states = std::min(block.expand.scalings, block.project.scalings);
  if (const DType dtype = common_dtype(call, 0, states - 1); !is_float(dtype))
    fail("it cannot take {}", dtype);
  Types types(outputs);
  Type h = call[0].without_contents();
  const auto linear = [&](const Block::Stage& stage) {
    h = linear_type(h, call[stage.weight], call.value(stage.bias) ? &call[stage.bias] : nullptr,
                    stage.transposed);
    if (call.value(stage.scalings) || call.value(stage.scalings + 1) ||
        call.value(stage.scalings + 2))
      std::ranges::copy(fp8_state_types(call, stage.scalings), &types[stage.next_scalings]);
  };
  const auto norm = [&] {
    if (!call.value(block.scale)) fail("its norm has no scale");
    if (!block.centres && call.value(block.shift)) fail("an RMS norm has no shift");
    for (const size_t slot : {block.scale, block.shift}) {
      require_type(call, slot, {h.dtype, Shape{h.dim(-1)}});
    }
    put(types, block.inner, h);
  };
  if (block.norm == NormPlace::pre) norm();
  if (block.expand) linear(block.expand);
  put(types, block.slope, h);
  if (block.gate != Gate::none && h.shape) {
    if (h.dim(-1).value() % 2 != 0) fail("it cannot split {} columns in two", h.dim(-1));
    h.shape->back() = h.dim(-1) / 2;
  }
  put(types, block.hidden, h);
  if (block.project) linear(block.project);
  put(types, block.mask, {DType::boolean, h.shape});
  require_type(call, block.residual, h);
  if (block.norm == NormPlace::post) norm();
  types[0] = h;
  return types;
}

/// One op of a stage with its operands, to be emitted forward or backward.
struct Step {
  std::string op;
  Exprs x;
  Attributes attributes;

  Exprs forward(Slots outputs = {true}) const {
    return emit(op, x, attributes, std::move(outputs));
  }
  Exprs backward(Expr dy, Exprs y = {}) const {
    Slots wanted(x.size(), op != "Dropout");
    wanted[0] = true;
    if (op == "Fp8Linear") wanted[3] = wanted[4] = false;
    return emit_grad(op, {{x, attributes, wanted}, std::move(y), {dy}});
  }
};

Step linear_step(const Block::Stage& stage, const Call& c, Expr x) {
  Step step{"Linear", {x, c.x[stage.weight], c.x[stage.bias]}, {{"transposed", stage.transposed}}};
  if (!c.x[stage.scalings]) return step;
  step.op = "Fp8Linear";
  for (size_t i = 0; i < 3; ++i) step.x.push_back(c.x[stage.scalings + i]);
  ScalingRecipe::of(c.attributes).write(step.attributes);
  return step;
}

/// Puts the next states of an FP8 layer in `y`.
Expr linear_forward(const Block::Stage& stage, const Call& c, Expr x, Exprs& y) {
  const Exprs results = linear_step(stage, c, x).forward(Slots(c.x[stage.scalings] ? 3 : 1, true));
  std::copy(results.begin() + 1, results.end(), &y[stage.next_scalings]);
  return results[0];
}

Step dropout_step(const Block::Stage& stage, Expr x) {
  return {"Dropout",
          {x, x.literal(Tensor::scalar(DType::float32, stage.ratio)),
           x.literal(Tensor::scalar(DType::boolean, 1))},
          {{"seed", stage.stream}}};
}

Step activation_step(Activation activation, Expr x) {
  switch (activation.kind) {
    case Activation::none: return {"Identity", {x}};
    case Activation::relu: return {"Relu", {x}};
    case Activation::swish: return {"Swish", {x}, {{"alpha", activation.alpha}}};
    default:
      return {
          "Gelu", {x}, {{"approximate", activation.kind == Activation::gelu ? "none" : "tanh"}}};
  }
}

Step norm_step(const Block& block, const Exprs& inputs, Expr x) {
  const Attributes attributes = {{"epsilon", block.epsilon}};
  if (!block.centres) return {"RMSNormalization", {x, inputs[block.scale]}, attributes};
  return {"LayerNormalization", {x, inputs[block.scale], inputs[block.shift]}, attributes};
}

Expr scaled(Expr x, float factor) {
  return factor == 1 ? x : cast(widened(x) * factor, x->dtype());
}

/// The result of the `expand` stage, and its slope, from that of its linear layer.
std::pair<Expr, Expr> expand_forward(const Block& block, Expr z) {
  Exprs halves = {z};
  if (block.gate != Gate::none) halves = emit("Split", halves, {{"axis", -1}}, {true, true});
  if (block.gate == Gate::first) std::swap(halves[0], halves[1]);
  const Step activation = activation_step(block.activation, halves[0]);
  const Expr active = activation.forward()[0];
  const bool is_gated = halves.size() == 2;
  Expr h = is_gated ? active * halves[1] : active;
  Exprs slopes = activation.backward(is_gated ? halves[1] : full_like(h, 1), {active});
  if (is_gated) slopes.insert(block.gate == Gate::first ? slopes.begin() : slopes.end(), active);
  if (block.expand.drops) {
    const Step dropout = dropout_step(block.expand, h);
    const Exprs dropped = dropout.forward({true, true});
    for (Expr& slope : slopes) slope = dropout.backward(slope, dropped)[0];
    h = dropped[0];
  }
  return {h, concat(slopes, -1)};
}

Exprs block_forward(const Block& block, const Call& c) {
  Exprs y(c.wanted.size());
  Expr h = c.x[0];
  if (block.norm == NormPlace::pre) h = y[block.inner] = norm_step(block, c.x, h).forward()[0];
  if (block.expand) {
    Expr slope;
    std::tie(h, slope) = expand_forward(block, linear_forward(block.expand, c, h, y));
    put(y, block.hidden, h);
    put(y, block.slope, slope);
  }
  if (block.project) h = linear_forward(block.project, c, h, y);
  if (block.project.drops) {
    const Exprs dropped = dropout_step(block.project, h).forward({true, true});
    h = dropped[0];
    y[block.mask] = dropped[1];
  }
  h = scaled(h, block.branch_scale);
  if (block.residual != kNone) h = h + scaled(c.x[block.residual], block.residual_scale);
  if (block.norm == NormPlace::post) h = norm_step(block, c.x, y[block.inner] = h).forward()[0];
  y[0] = h;
  return y;
}

Exprs block_backward(const Block& block, const GradCall& c) {
  Exprs dx(c.x.size());
  Expr d = c.dy[0];
  const auto through = [&](const Step& step, size_t factor, size_t addend) {
    const Exprs gradients = step.backward(d);
    d = gradients[0];
    dx[factor] = gradients[1];
    dx[addend] = at(gradients, 2);
    return gradients;
  };
  const auto through_linear = [&](const Block::Stage& stage, Expr x) {
    dx[stage.scalings + 2] = at(through(linear_step(stage, c, x), stage.weight, stage.bias), 5);
  };
  const auto through_norm = [&](Expr x) {
    through(norm_step(block, c.x, x), block.scale, block.shift);
  };

  const Expr inner = at(c.y, block.inner);
  if (block.norm == NormPlace::post) through_norm(inner);
  put(dx, block.residual, scaled(d, block.residual_scale));
  d = scaled(d, block.branch_scale);
  if (block.project.drops) d = dropout_step(block.project, d).backward(d, {{}, c.y[block.mask]})[0];
  if (block.project) through_linear(block.project, block.expand ? c.y[block.hidden] : c.x[0]);
  if (block.expand) {
    // Where a ReLU is off it stops even an infinite gradient, such as that of a root at 0.
    const Expr slope = c.y[block.slope];
    d = where(emit("Equal", {slope, slope.scalar(0)}), slope.scalar(0),
              (block.gate == Gate::none ? d : concat({d, d}, -1)) * slope);
    through_linear(block.expand, block.norm == NormPlace::pre ? inner : c.x[0]);
  }
  if (block.norm == NormPlace::pre) through_norm(c.x[0]);
  dx[0] = dx[0] ? dx[0] + d : d;
  return dx;
}

void register_block(Registry& registry, OpDef def) {
  const auto block = [name = def.name](const Attributes& attributes) {
    return Block::of(name, attributes);
  };
  for (const std::string stage :
       def.name == "FusedFeedForward" ? std::vector{"1", "2"} : std::vector{""}) {
    for (const std::string operand : {"x", "w", "dy"}) {
      def.state_inputs.push_back(def.inputs.size());
      def.inputs.push_back(str("{}_scaling{}?", operand, stage));
      if (operand != "dy") def.outputs.push_back("next_" + def.inputs.back());
    }
    def.backward_states.push_back(def.state_inputs.back());
  }
  def.since = OpDef::kNotStandard;
  def.infer = [block, outputs = def.outputs.size()](const Signature& call) {
    return infer_block(block(call.attributes), call, outputs);
  };
  def.decompose = [block](const Call& c) { return block_forward(block(c.attributes), c); };
  def.gradient = [block](const GradCall& c) { return block_backward(block(c.attributes), c); };
  def.saved = [block](const Attributes& attributes) {
    const Block b = block(attributes);
    std::vector<size_t> slots = {b.hidden, b.slope, b.mask, b.inner};
    std::erase(slots, kNone);
    return slots;
  };
  def.streams = seeds_of_ratios;
  def.variant = [](const Attributes& attributes) {
    std::vector<std::string> words;
    for (const char* name : {"norm", "activation"}) {
      if (attributes.has(name) && attributes.text(name) != "none")
        words.push_back(attributes.text(name));
    }
    if (attributes.get_or<std::string>("gate", "none") != "none") words.emplace_back("gated");
    return join(words, "_");
  };
  def.precision = kProducts;
  register_op(registry, std::move(def));
}

}  // namespace

std::vector<std::string> seeds_of_ratios(const Signature& call) {
  std::vector<std::string> seeds;
  for (const auto& [name, ratio] : call.attributes) {
    if (name.starts_with("ratio") && ratio != Attribute(0.0))
      seeds.push_back("seed" + name.substr(5));
  }
  return seeds;
}

void register_fused(Registry& registry) {
  const auto all = [](std::initializer_list<Attributes> groups) {
    Attributes joined;
    for (const Attributes& group : groups) {
      for (const auto& [name, value] : group) joined.set(name, value);
    }
    return joined;
  };
  const Attributes linear = {{"transposed", 0}};
  const Attributes activation = {{"alpha", 1.0}, {"gate", "none"}};
  const Attributes residual = {{"branch_scale", 1.0}, {"residual_scale", 1.0}};
  const Attributes norm = {{"epsilon", 1e-5}, {"norm_kind", "layer"}};
  const Attributes whole = {
      {"norm", "none"}, {"residual", 0}, {"transposed1", 0}, {"transposed2", 0}};
  register_block(registry, {.name = "FusedFeedForward",
                            .inputs = {"x", "w1", "b1?", "w2", "b2?", "scale?", "shift?"},
                            .outputs = {"y", "hidden?", "slope?", "mask?", "inner?"},
                            .defaults = all({whole, activation, residual, norm})});
  register_block(registry, {.name = "FusedLinearActivation",
                            .inputs = {"x", "w", "b?"},
                            .outputs = {"y", "slope?"},
                            .defaults = all({linear, activation})});
  register_block(registry, {.name = "FusedLinearResidual",
                            .inputs = {"x", "w", "b?", "residual"},
                            .outputs = {"y", "mask?"},
                            .defaults = all({linear, residual})});
  register_block(registry, {.name = "FusedLinearResidualNorm",
                            .inputs = {"x", "w", "b?", "residual", "scale", "shift?"},
                            .outputs = {"y", "mask?", "inner?"},
                            .defaults = all({linear, residual, norm})});
}

}  // namespace ops

Expr activated(Expr x, Activation activation) {
  return activation.kind == Activation::none ? x : ops::activation_step(activation, x).forward()[0];
}

}  // namespace solder
