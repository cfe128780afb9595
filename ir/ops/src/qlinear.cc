// The ops that take and give quantized tensors: ONNX's two, and those of ONNX Runtime's quantizer.
#include "integer.h"

namespace solder::ops {
namespace {

/// Operand `first`, whose scale and zero point follow it.
Expr dequantized_operand(const Call& c, size_t first) {
  return emit("DequantizeLinear", {c.x[first], c.x[first + 1], c.x[first + 2]});
}

Expr quantized_to(DType dtype, Expr x, Expr scale, Expr zero) {
  if (!zero) zero = x.literal(Tensor::scalar(dtype, 0));
  return emit("QuantizeLinear", {x, scale, zero});
}

/// `sums` times `factor`, rounded.
Expr requantized(Expr sums, Expr factor, Expr zero) {
  const Expr real = cast(sums, DType::float32) * factor;
  return emit("QuantizeLinear", {real, real.scalar(1), scalar_if_single(zero)});
}

Expr scale_in(const Call& c, size_t slot) {
  return cast(scalar_if_single(c.x[slot]), DType::float32);
}

Exprs decompose_qlinear_product(const Call& c) {
  const Expr sums = emit("MatMulInteger", {c.x[0], c.x[3], c.x[2], c.x[5]});
  if (product(c.x[6].type().dims()) != 1) fail("its result needs one scale, not {}", c.x[6].type());
  return {requantized(sums, for_rows(scale_in(c, 1)) * scale_in(c, 4) / scale_in(c, 6), c.x[7])};
}

Exprs decompose_qlinear_convolution(const Call& c) {
  const ConvolutionSums result = convolve_integers(c.x[0], c.x[3], c.x[2], c.x[5], c.attributes);
  Expr sums = result.sums;
  if (c.x[8]) sums = sums + result.for_filters(cast(c.x[8], sums->dtype()));
  const Expr factor = result.for_filters(scale_in(c, 1) * scale_in(c, 4) / scale_in(c, 6));
  return {result.with_channels_first(requantized(sums, factor, c.x[7]))};
}

Exprs decompose_qlinear_gemm(const Call& c) {
  const auto gemm = c.attributes.as<attr::Gemm>();
  Expr sums = emit("MatMulInteger", {gemm.trans_a ? transposed(c.x[0]) : c.x[0],
                                     gemm.trans_b ? transposed(c.x[3]) : c.x[3], c.x[2], c.x[5]});
  if (c.x[6]) sums = sums + c.x[6];
  const Expr factor = gemm.alpha * scale_in(c, 1) * scale_in(c, 4);
  if (!c.x[7]) return {cast(sums, DType::float32) * factor};
  return {requantized(sums, factor / scale_in(c, 7), c.x[8])};
}

Expr scaled_integer_product(Expr a, Expr b, Expr a_zero, Expr b_zero, Expr scale, Expr bias) {
  const Expr y = cast(emit("MatMulInteger", {a, b, a_zero, b_zero}), scale->dtype()) * scale;
  return bias ? y + bias : y;
}

Exprs decompose_product_to_float(const Call& c) {
  const Expr scale = for_rows(scale_in(c, 2)) * scale_in(c, 3);
  const Expr bias = c.x[6] ? cast(c.x[6], DType::float32) : Expr();
  return {
      cast(scaled_integer_product(c.x[0], c.x[1], c.x[4], c.x[5], scale, bias), c.x[2]->dtype())};
}

Exprs decompose_dynamic_product(const Call& c) {
  const Exprs a = emit("DynamicQuantizeLinear", {c.x[0]}, {}, {true, true, true});
  return {scaled_integer_product(a[0], c.x[1], a[2], c.x[3], a[1] * scale_in(c, 2), c.x[4])};
}

Exprs decompose_qlinear_concat(const Call& c) {
  Exprs parts;
  for (size_t first = 2; first + 2 < c.x.size() && c.x[first]; first += 3)
    parts.push_back(dequantized_operand(c, first));
  return {
      emit("QuantizeLinear", {concat(parts, c.attributes.as<attr::Axis>().axis), c.x[0], c.x[1]})};
}

/// `compute` on real numbers, of `count` operands that each come with a scale and a zero point.
Decompose between_quantizers(size_t count,
                             std::function<Expr(const Exprs&, const Attributes&)> compute) {
  return [count, compute = std::move(compute)](const Call& c) {
    Exprs operands;
    for (size_t i = 0; i < count; ++i) operands.push_back(dequantized_operand(c, 3 * i));
    return Exprs{quantized_to(c.x[0]->dtype(), compute(operands, c.attributes), c.x[3 * count],
                              c.x[3 * count + 1])};
  };
}

Decompose between_quantizers(size_t count, const char* op) {
  return between_quantizers(count, [op](const Exprs& x, const Attributes&) { return emit(op, x); });
}

Expr leaky_reals(const Exprs& x, const Attributes& a) {
  return where(less(x[0], x[0].scalar(0)), x[0] * a.real("alpha"), x[0]);
}

Expr pooled_reals(const Exprs& x, const Attributes& a) {
  if (!a.flag("channels_last")) return emit("GlobalAveragePool", x);
  return reduce("ReduceMean", x[0], axis_range(1, x[0].rank() - 1), true);
}

Expr window_averages(const Exprs& x, Attributes a) {
  const bool has_channels_last = a.flag("channels_last");
  a.erase("channels_last");
  if (!has_channels_last) return emit("AveragePool", x, a);
  Ints there = axis_range(0, x[0].rank()), back = there;
  std::rotate(there.begin() + 1, there.end() - 1, there.end());
  std::rotate(back.begin() + 1, back.begin() + 2, back.end());
  return transpose(emit("AveragePool", {transpose(x[0], there)}, a), back);
}

Expr softmax_of_its_opset(const Exprs& x, const Attributes& a) {
  constexpr int64_t kAlongOneAxis = 13;
  const Attributes axis = {{"axis", a.integer("axis")}};
  if (a.integer("opset") >= kAlongOneAxis) return emit("Softmax", x, axis);
  return with_shape(emit("Softmax", {emit("Flatten", x, axis)}), {emit("Shape", x)});
}

void register_runtime_qlinear(Registry& registry) {
  const auto add = [&](OpDef def) {
    def.domain = "com.microsoft";
    def.differentiable = def.folds = false;
    def.infer = [decompose = def.decompose](const Signature& call) {
      return infer_by_decomposing(call, decompose, 1);
    };
    register_op(registry, std::move(def));
  };
  const std::vector<std::string> one = {"x", "x_scale", "x_zero?", "y_scale", "y_zero?"};
  const std::vector<std::string> two = {"a",       "a_scale", "a_zero?", "b",
                                        "b_scale", "b_zero?", "y_scale", "y_zero?"};
  add({.name = "QLinearAdd", .inputs = two, .decompose = between_quantizers(2, "Add")});
  add({.name = "QLinearMul", .inputs = two, .decompose = between_quantizers(2, "Mul")});
  add({.name = "QLinearSigmoid", .inputs = one, .decompose = between_quantizers(1, "Sigmoid")});
  add({.name = "QLinearLeakyRelu",
       .inputs = one,
       .defaults = {{"alpha", 0.01}},
       .decompose = between_quantizers(1, leaky_reals)});
  add({.name = "QLinearGlobalAveragePool",
       .inputs = one,
       .defaults = {{"channels_last", 0}},
       .decompose = between_quantizers(1, pooled_reals)});
  add({.name = "QLinearAveragePool",
       .inputs = one,
       .defaults = {{"channels_last", 0}},
       .decompose = between_quantizers(1, window_averages)});
  add({.name = "QLinearSoftmax",
       .inputs = one,
       .defaults = {{"axis", -1}},
       .decompose = between_quantizers(1, softmax_of_its_opset)});
  add({.name = "QLinearConcat",
       .inputs = {"y_scale", "y_zero", "parts..."},
       .decompose = decompose_qlinear_concat});
  add({.name = "QGemm",
       .inputs = {"a", "a_scale", "a_zero", "b", "b_scale", "b_zero", "c?", "y_scale?", "y_zero?"},
       .defaults = {{"alpha", 1.0}, {"transA", 0}, {"transB", 0}},
       .decompose = decompose_qlinear_gemm});
  add({.name = "MatMulIntegerToFloat",
       .inputs = {"a", "b", "a_scale", "b_scale", "a_zero?", "b_zero?", "bias?"},
       .decompose = decompose_product_to_float});
  add({.name = "DynamicQuantizeMatMul",
       .inputs = {"a", "b", "b_scale", "b_zero?", "bias?"},
       .decompose = decompose_dynamic_product});
}

}  // namespace

void register_qlinear(Registry& registry) {
  const auto like = [](const char* op) {
    return [op](const Signature& call) {
      return Types{{call[7].dtype, shape_of_product(op, call[0], call[3], call.attributes)}};
    };
  };
  OpDef def{.name = "QLinearMatMul",
            .inputs = {"a", "a_scale", "a_zero", "b", "b_scale", "b_zero", "y_scale", "y_zero"},
            .infer = like("MatMul"),
            .decompose = decompose_qlinear_product,
            .differentiable = false,
            .folds = false};
  register_op(registry, def);

  def.name = "QLinearConv";
  def.inputs.emplace_back("bias?");
  def.defaults = registry.find<OpDef>("Conv")->defaults;
  def.infer = like("Conv");
  def.decompose = decompose_qlinear_convolution;
  register_op(registry, def);
  register_runtime_qlinear(registry);
}

}  // namespace solder::ops
