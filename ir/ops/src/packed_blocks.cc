// ONNX Runtime's MatMulNBits. Its weight comes from one op, so that a plan unpacks a constant once,
// in one pass.
#include "solder/ir/packed_blocks.h"

#include "common.h"

namespace solder::ops {
namespace {

Types infer_dequantize_blocks(const Signature& call) {
  const auto a = call.attributes.as<attr::PackedBlocks>();
  if (a.bits != 2 && a.bits != 4 && a.bits != 8) fail("{} bits are not supported", a.bits);
  if (std::min({a.rows, a.columns, a.block_size}) < 1 || a.block_size % a.codes_in_a_byte() != 0)
    fail("blocks of {} in a {} by {} weight are not supported", a.block_size, a.rows, a.columns);
  element_count(Ints{a.rows, a.columns});
  element_count(Ints{a.rows, a.block_size});
  const auto require_row = [&](size_t i, int64_t count) {
    if (call[i].shape && contradict(product(call[i].dims()), a.rows * count))
      fail("input {} is {}, where {} elements are needed", i, call[i], a.rows * count);
  };
  require_type(call, 0, {DType::uint8});
  if (call[1].dtype != DType::undefined && !is_float(call[1].dtype))
    fail("its scales are {}", call[1]);
  require_row(0, a.bytes_for(a.blocks() * a.block_size));
  require_row(1, a.blocks());
  if (call.value(2))
    require_row(2, call[2].dtype == DType::uint8 ? a.bytes_for(a.blocks()) : a.blocks());
  return {{call[1].dtype, Shape{a.rows, a.columns}}};
}

/// The codes of each row, looked up by the byte.
Expr unpacked_rows(Expr bytes, const attr::PackedBlocks& a, DType dtype) {
  std::vector<double> codes;
  for (int64_t byte = 0; byte < 256; ++byte) {
    for (int64_t shift = 0; shift < 8; shift += a.bits)
      codes.push_back(static_cast<double>((byte >> shift) % (int64_t{1} << a.bits)));
  }
  const Expr table = bytes.literal(Tensor::of(dtype, {256, a.codes_in_a_byte()}, codes));
  return reshape(emit("Gather", {table, cast(bytes, DType::int32)}), {a.rows, -1});
}

Exprs decompose_dequantize_blocks(const Call& c) {
  const auto a = c.attributes.as<attr::PackedBlocks>();
  const DType dtype = c.x[1]->dtype();
  const auto by_block = [&](Expr x) { return reshape(x, {a.rows, a.blocks(), -1}); };
  Expr zero = c.x[2];
  if (zero && zero->dtype() == DType::uint8)
    zero = slice(unpacked_rows(zero, a, dtype), 1, 0, a.blocks());
  zero = zero ? by_block(cast(zero, dtype)) : c.x[1].scalar(a.usual_zero());
  const Expr weight = (by_block(unpacked_rows(c.x[0], a, dtype)) - zero) * by_block(c.x[1]);
  return {slice(reshape(weight, {a.rows, -1}), 1, 0, a.columns)};
}

Exprs decompose_packed_product(const Call& c) {
  if (c.x[4]) fail("an index of groups is not supported");
  const auto a = c.attributes.as<attr::PackedBlocks>();
  const Expr weight =
      emit("DequantizeBlocks", {c.x[1], c.x[2], c.x[3]},
           {{"N", a.rows}, {"K", a.columns}, {"block_size", a.block_size}, {"bits", a.bits}});
  return {emit("Linear", {c.x[0], weight, c.x[5]}, {{"transposed", 1}})};
}

}  // namespace

void register_packed_blocks(Registry& registry) {
  register_op(registry, {.name = "DequantizeBlocks",
                         .since = OpDef::kNotStandard,
                         .inputs = {"codes", "scales", "zeros?"},
                         .infer = infer_dequantize_blocks,
                         .decompose = decompose_dequantize_blocks,
                         .folds = false});
  register_composite(registry, {.name = "MatMulNBits",
                                .domain = "com.microsoft",
                                .inputs = {"x", "codes", "scales", "zeros?", "groups?", "b?"},
                                .decompose = decompose_packed_product});
}

}  // namespace solder::ops
