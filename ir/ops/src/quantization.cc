// QuantizeLinear and DequantizeLinear. Neither is folded: together they tell a runtime what to
// compute in integers.
#include <cmath>

#include "common.h"
#include "solder/ir/small_types.h"

namespace solder::ops {
namespace {

/// A scale or a zero point, ready to broadcast against the data.
Expr spread(const Call& c, size_t i, DType dtype) {
  const Expr parameter = cast(c.x[i], dtype);
  if (product(parameter.type().dims()) == 1) return reshape(parameter, {});
  const int64_t axis = c.attributes.as<attr::Axis>().axis;
  const int64_t block = c.attributes.as<attr::Quantization>().block_size;
  Shape fitting = {c.x[0].type().dim(axis)};
  if (block > 0) {
    fitting = c.x[0].type().dims();
    Dim& blocks = fitting[wrap_axis(axis, c.x[0].rank())];
    blocks = (blocks + (block - 1)) / block;
  }
  if (block < 0 || contradict(parameter.type(), {dtype, fitting}))
    fail("{} does not fit {} along axis {}", c.x[i].type(), c.x[0].type(), axis);
  if (block == 0) return along_axis(parameter, axis, c.x[0].rank());
  return emit("Gather", {parameter, positions(size_of(c.x[0], axis)) / static_cast<double>(block)},
              {{"axis", axis}});
}

DType result_dtype(const Attributes& attributes, DType otherwise) {
  return dtype_attribute(attributes, "output_dtype", otherwise);
}

Exprs decompose_quantize(const Call& c) {
  const DType dtype = result_dtype(c.attributes, c.x[2] ? c.x[2]->dtype() : DType::uint8);
  const DType real = dtype_attribute(c.attributes, "precision",
                                     is_small(c.x[1]->dtype()) ? DType::float32 : c.x[1]->dtype());
  Expr y = widened(cast(c.x[0], real) / spread(c, 1, real));
  if (!is_small_float(dtype)) y = emit("Round", {y});
  if (c.x[2]) y = y + spread(c, 2, y->dtype());
  if (is_small_float(dtype)) {
    return {emit("Cast", {y},
                 {{"to", static_cast<int>(dtype)},
                  {"saturate", c.attributes.as<attr::QuantizeLinear>().saturate}})};
  }
  if (!is_integral(dtype) && !is_small(dtype)) fail("quantizing to {} is not supported", dtype);
  const double count = std::ldexp(1, bits(dtype));
  const double lowest = round_to(dtype, -1) < 0 ? -count / 2 : 0;
  return {cast(emit("Clip", {y, y.scalar(lowest), y.scalar(lowest + count - 1)}), dtype)};
}

Exprs decompose_dequantize(const Call& c) {
  const DType real = c.x[1]->dtype() == DType::float64 ? DType::float64 : DType::float32;
  Expr y = cast(c.x[0], real);
  if (c.x[2]) y = y - spread(c, 2, real);
  return {cast(y * spread(c, 1, real), result_dtype(c.attributes, c.x[1]->dtype()))};
}

}  // namespace

void register_quantization(Registry& registry) {
  OpDef def{.inputs = {"x", "scale", "zero?"},
            .defaults = Attributes::defaults<attr::Quantization>(),
            .folds = false};
  def.name = "DequantizeLinear";
  def.decompose = decompose_dequantize;
  def.infer = [](const Signature& call) {
    return Types{{result_dtype(call.attributes, call[1].dtype), call[0].shape}};
  };
  register_op(registry, def);

  def.name = "QuantizeLinear";
  def.differentiable = false;
  def.defaults = Attributes::defaults<attr::Quantization, attr::QuantizeLinear>();
  def.decompose = decompose_quantize;
  def.infer = [](const Signature& call) {
    return Types{{result_dtype(call.attributes, call.value(2) ? call[2].dtype : DType::uint8),
                  call[0].shape}};
  };
  register_op(registry, def);
}

}  // namespace solder::ops
