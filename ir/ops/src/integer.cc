// Products of 8-bit integers, and quantizing by a tensor's own range.
#include "integer.h"

#include "solder/ir/integer_ops.h"
#include "windows.h"

namespace solder {
namespace ops {
namespace {

/// So many products of differences of bytes add up in float32 with no rounding.
constexpr int64_t kExactDepth = (1 << 24) / (255 * 255);

Expr less_zero_point(Expr x, Expr zero, DType real) {
  return zero ? cast(x, real) - cast(zero, real) : cast(x, real);
}

void require_bytes(const Signature& call, size_t operand, size_t zero) {
  const DType dtype = call[operand].dtype;
  if (dtype != DType::undefined && dtype != DType::uint8 && dtype != DType::int8)
    fail("it takes 8-bit integers, not {}", call[operand]);
  require_type(call, zero, {dtype});
}

Types infer_integer_sums(const char* op, const Signature& call) {
  require_bytes(call, 0, 2);
  require_bytes(call, 1, 3);
  return {{DType::int32, shape_of_product(op, call[0], call[1], call.attributes)}};
}

// Each device has a float32 product, which is exact on short stretches of the depth.
Exprs decompose_integer_product(const Call& c) {
  const Expr a = less_zero_point(c.x[0], for_rows(c.x[2]), DType::float32);
  const Expr b = less_zero_point(c.x[1], scalar_if_single(c.x[3]), DType::float32);
  const int64_t depth = a.type().dim(-1).value();
  if (depth <= kExactDepth) return {cast(matmul(a, b), DType::int32)};
  constexpr int64_t kStretch = 256;
  Expr sums;
  for (int64_t first = 0; first < depth; first += kStretch) {
    const Expr part = cast(matmul(slice(a, -1, first, first + kStretch),
                                  slice(b, b.rank() == 1 ? 0 : -2, first, first + kStretch)),
                           DType::int32);
    sums = sums ? sums + part : part;
  }
  return {sums};
}

Types infer_integer_linear(const Signature& call) {
  using Slot = FusedIntegerLinear;
  activation_in(call.attributes);
  Type y{DType::float32, infer_integer_sums("MatMul", call)[0].shape};
  for (const size_t slot : {Slot::offset, Slot::scale, Slot::bias, Slot::residual}) {
    if (!call.value(slot)) continue;
    require_type(call, slot, {slot == Slot::offset ? DType::int32 : DType::float32});
    y.shape = y.shape && call[slot].shape ? std::optional(broadcast(y.dims(), call[slot].dims()))
                                          : std::nullopt;
  }
  return {y};
}

Exprs decompose_integer_linear(const Call& c) {
  using Slot = FusedIntegerLinear;
  Expr y =
      emit("MatMulInteger", {c.x[Slot::a], c.x[Slot::b], c.x[Slot::a_zero], c.x[Slot::b_zero]});
  if (c.x[Slot::offset]) y = y + c.x[Slot::offset];
  y = cast(y, DType::float32) * c.x[Slot::scale];
  if (c.x[Slot::bias]) y = y + c.x[Slot::bias];
  y = activated(y, activation_in(c.attributes));
  return {c.x[Slot::residual] ? y + c.x[Slot::residual] : y};
}

Ints channels_to_the_end(int64_t rank) {
  Ints order = axis_range(1, rank + 1);
  order.front() = 0;
  order.back() = 1;
  return order;
}

/// Each window of `x` along the last axis, tap by tap with the channels innermost.
Expr unfolded_bytes(Expr x, Expr w, Expr zero, const Attributes& a) {
  const size_t rank = x.rank() - 2;
  const Values operands = {x.value(), w.value()};
  std::vector<WindowAxis> window;
  for (size_t i = 0; i < rank; ++i)
    window.push_back(pads_to_fit(a) ? sized_axis({operands, a}, Slide::convolution, i)
                                    : declared_axis(a, &w.type(), rank, i));
  x = transpose(x, channels_to_the_end(x.rank()));
  const auto border = [&](int64_t axis, int64_t width) {
    return emit("Expand",
                {zero ? scalar_if_single(zero) : x.scalar(0),
                 concat({sizes_of(x, 0, axis), x.ints({width}), sizes_of(x, axis + 1, x.rank())})});
  };
  for (int64_t axis = x.rank() - 2; axis >= 1; --axis) {
    const WindowAxis& along = window[axis - 1];
    if (along.before + along.after > 0)
      x = concat({border(axis, along.before), x, border(axis, along.after)}, axis);
    Exprs taps;
    for (int64_t tap = 0; tap < along.kernel; ++tap) {
      const int64_t spared = (along.kernel - 1 - tap) * along.dilation;
      taps.push_back(emit(
          "Slice", {x, x.ints({tap * along.dilation}), x.ints({spared > 0 ? -spared : INT64_MAX}),
                    x.ints({axis}), x.ints({along.stride})}));
    }
    x = taps.size() == 1 ? taps[0] : concat(taps, -1);
  }
  return x;
}

Exprs decompose_integer_convolution(const Call& c) {
  const ConvolutionSums result = convolve_integers(c.x[0], c.x[1], c.x[2], c.x[3], c.attributes);
  return {result.with_channels_first(cast(result.sums, DType::int32))};
}

// Where all is 0, the specification divides 0 by 0. The scale is then 1, as in ONNX Runtime.
Exprs decompose_dynamic_quantizing(const Call& c) {
  const Expr x = c.x[0];
  const Expr with_zero = concat({flat(x), reshape(x.scalar(0), {1})});
  const Expr least = reduce("ReduceMin", with_zero, {0}, false);
  const Expr most = reduce("ReduceMax", with_zero, {0}, false);
  const Expr scale = where(equal(least, most), x.scalar(1), (most - least) / 255);
  const Expr zero = emit("QuantizeLinear", {-least, scale});
  return {emit("QuantizeLinear", {x, scale, zero}), scale, zero};
}

}  // namespace

Expr scalar_if_single(Expr parameter) {
  return parameter && parameter.rank() == 1 && parameter.type().dim(0) == 1 ? reshape(parameter, {})
                                                                            : parameter;
}

Expr for_rows(Expr parameter) {
  parameter = scalar_if_single(parameter);
  return parameter && parameter.rank() == 1 ? unsqueeze(parameter, {1}) : parameter;
}

Expr ConvolutionSums::for_filters(Expr parameter) const {
  parameter = scalar_if_single(parameter);
  return has_channels_last || parameter.rank() == 0 ? parameter
                                                    : along_axis(parameter, 1, sums.rank());
}

Expr ConvolutionSums::with_channels_first(Expr like_sums) const {
  if (!has_channels_last) return like_sums;
  Ints order = axis_range(0, sums.rank() - 1);
  order.insert(order.begin() + 1, sums.rank() - 1);
  return transpose(like_sums, order);
}

ConvolutionSums convolve_integers(Expr x, Expr w, Expr x_zero, Expr w_zero, const Attributes& a) {
  if (x_zero && product(x_zero.type().dims()) != 1)
    fail("its input needs one zero point, not {}", x_zero.type());
  const Ints sizes = w.type().sizes();
  const int64_t depth = element_count(std::span(sizes).subspan(1));
  w_zero = scalar_if_single(w_zero);
  if (a.as<attr::Convolution>().group == 1) {
    const Expr filters =
        transposed(reshape(transpose(w, channels_to_the_end(w.rank())), {sizes[0], depth}));
    return {emit("MatMulInteger", {unfolded_bytes(x, w, x_zero, a), filters, x_zero, w_zero}),
            true};
  }
  const DType real = depth <= kExactDepth ? DType::float32 : DType::float64;
  if (w_zero && w_zero.rank() == 1) w_zero = along_axis(w_zero, 0, w.rank());
  // A library may transform the filters, which rounds.
  return {emit("Round", {emit("Conv",
                              {less_zero_point(x, scalar_if_single(x_zero), real),
                               less_zero_point(w, w_zero, real)},
                              a)})};
}

std::optional<Shape> shape_of_product(const char* op, const Type& a, const Type& b,
                                      const Attributes& attributes) {
  Graph scratch;
  const Values operands = {scratch.add_input("", {DType::float32, a.shape}),
                           scratch.add_input("", {DType::float32, b.shape})};
  return infer_call(*scratch.registry().find<OpDef>(op), {operands, attributes})[0].shape;
}

void register_integer(Registry& registry) {
  const auto add = [&](OpDef def) {
    def.differentiable = def.folds = false;
    register_op(registry, std::move(def));
  };
  add({.name = "DynamicQuantizeLinear",
       .outputs = {"y", "scale", "zero"},
       .infer =
           [](const Signature& call) {
             return Types{
                 {DType::uint8, call[0].shape}, {DType::float32, Shape()}, {DType::uint8, Shape()}};
           },
       .decompose = decompose_dynamic_quantizing});
  add({.name = "MatMulInteger",
       .inputs = {"a", "b", "a_zero?", "b_zero?"},
       .infer = std::bind_front(infer_integer_sums, "MatMul"),
       .decompose = decompose_integer_product});
  add({.name = "ConvInteger",
       .inputs = {"x", "w", "x_zero?", "w_zero?"},
       .defaults = registry.find<OpDef>("Conv")->defaults,
       .infer = std::bind_front(infer_integer_sums, "Conv"),
       .decompose = decompose_integer_convolution});
  register_op(registry,
              {.name = "FusedIntegerLinear",
               .since = OpDef::kNotStandard,
               .inputs = {"a", "b", "a_zero?", "b_zero?", "offset?", "scale", "bias?", "residual?"},
               .defaults = {{"activation", "none"}, {"alpha", 1.0}},
               .infer = infer_integer_linear,
               .decompose = decompose_integer_linear,
               .folds = false});
}

}  // namespace ops

bool FusedIntegerLinear::is_plain(Slot slot, const Type& operand, const Type& y) {
  if (!operand.shape || !y.shape || y.rank() == 0 || operand.rank() > y.rank()) return false;
  if (slot == residual) return provably_same(operand, y);
  const Dim elements = product(operand.dims());
  return (slot == scale && elements == 1) ||
         (operand.rank() > 0 && operand.dim(-1) == y.dim(-1) && elements == y.dim(-1));
}

}  // namespace solder
