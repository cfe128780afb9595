// Fourier transforms and mel filters. The last axis holds a real part, and perhaps an imaginary
// one.
#include "common.h"
#include "solder/ir/spectral_ops.h"

namespace solder {

std::optional<DftExtent> DftExtent::of(const Signature& dft) {
  const Dim given = dft.value(2) ? ops::one_entry(dft, 2) : Dim(-2);
  if (!dft[0].shape || !given.is_static()) return std::nullopt;
  const int64_t axis = wrap_axis(given.value(), dft[0].rank());
  if (axis == dft[0].rank() - 1) fail("it cannot transform the last axis, which holds the parts");
  const auto [inverse, onesided] = dft.attributes.as<attr::Dft>();
  const Dim& size = dft[0].dim(axis);
  Dim length = inverse && onesided ? (size - 1) * 2 : size;
  if (dft.value(1)) length = ops::one_entry(dft, 1);
  if (length.is_static() && length.value() < 1) fail("it cannot transform {} points", length);
  return DftExtent{axis, ops::as_size(length)};
}

namespace ops {
namespace {

void require_parts(const Type& x) {
  if (x.shape && contradict(x.dim(-1), 1) && contradict(x.dim(-1), 2))
    fail("the last axis of {} must be 1 for real numbers, or 2 for complex ones", x);
}

Types infer_dft(const Signature& call) {
  require_parts(call[0]);
  if (!call[0].shape) return {{call[0].dtype}};
  const auto [inverse, onesided] = call.attributes.as<attr::Dft>();
  const std::optional<DftExtent> extent = DftExtent::of(call);
  Shape shape = extent ? call[0].dims() : unknown_shape(call[0].rank());
  if (extent)
    shape[extent->axis] = as_size(onesided && !inverse ? extent->length / 2 + 1 : extent->length);
  shape.back() = inverse && onesided ? 1 : 2;
  return {{call[0].dtype, shape}};
}

/// The first elements of `x` along an axis, as many as `model` has.
Expr cut_like(Expr x, Expr model, int64_t axis) {
  return emit("Slice", {x, x.ints({0}), sizes_of(model, axis, axis + 1), x.ints({axis})});
}

// The adjoint of a transform is the other direction's, times or over the length.
Exprs dft_gradient(const GradCall& c) {
  const Expr x = c.x[0];
  const Values operands = values_of(c.x);
  const std::optional<DftExtent> extent = DftExtent::of({operands, c.attributes});
  if (!extent) fail("its axis is not known");
  const int64_t axis = extent->axis;
  const auto [inverse, onesided] = c.attributes.as<attr::Dft>();
  const Expr dy = widened(c.dy[0]);
  const Expr length =
      c.x[1] ? reshape(cast(c.x[1], DType::int64), {}) : size_of(inverse ? dy : x, axis);
  Expr dx = emit("DFT", {dy, length, length.scalar(static_cast<double>(axis))},
                 {{"inverse", !inverse}, {"onesided", inverse && onesided}});
  dx = inverse ? dx / cast(length, dx->dtype()) : dx * cast(length, dx->dtype());
  if (inverse && onesided) {
    // A bin also stands for its mirror image, unless it is its own.
    const Expr bins = positions(size_of(dx, axis));
    const Expr is_alone = equal(emit("Mod", {bins * 2, length}), bins.scalar(0));
    dx = dx * along_axis(2 - cast(is_alone, dx->dtype()), axis, x.rank());
  }
  dx = cut_like(cast(dx, x->dtype()), x, x.rank() - 1);
  return {c.x[1] ? cut_like(concat({dx, full_like(x, 0)}, axis), x, axis) : dx};
}

// This is no default of the op's, which saving would drop: ONNX's checker then assumes 0.
bool keeps_one_side(const Attributes& stft) { return stft.get_or<int64_t>("onesided", 1) != 0; }

Types infer_stft(const Signature& call) {
  const Type& x = call[0];
  // ONNX Runtime takes a real signal without its last axis, and PyTorch exports it so.
  if (x.shape && x.rank() != 2) {
    require_rank(call, 0, 3);
    require_parts(x);
  }
  require_rank(call, 2, 1);
  const Dim step = one_entry(call, 1);
  const Dim samples = dim_or_unknown(x, 1);
  Dim length = call.value(2) ? dim_or_unknown(call[2], 0) : samples;
  if (call.value(3)) {
    const Dim given = as_size(one_entry(call, 3));
    if (call.value(2) && contradict(given, length))
      fail("its window has {} elements, but its frames have {}", length, given);
    if (!call.value(2) || given.is_static()) length = given;
  }
  if (step.is_static() && step.value() < 1) fail("its step is {}", step);
  if (const auto sizes = to_ints({samples, length}); sizes && (*sizes)[0] < (*sizes)[1])
    fail("a signal of {} samples is shorter than a frame of {}", samples, length);
  const Dim bins = keeps_one_side(call.attributes) ? length / 2 + 1 : length;
  const Dim frames = (samples - length + step) / step;
  return {{x.dtype, Shape{dim_or_unknown(x, 0), as_size(frames), as_size(bins), 2}}};
}

Exprs decompose_stft(const Call& c) {
  const Expr x = c.x[0].rank() == 2 ? unsqueeze(c.x[0], {2}) : c.x[0];
  const Expr window = c.x[2];
  const auto number = [](Expr given) { return reshape(cast(given, DType::int64), {}); };
  const Expr step = number(c.x[1]);
  const Expr length = c.x[3] ? number(c.x[3]) : window ? size_of(window, 0) : size_of(x, 1);
  const Expr starts = positions((size_of(x, 1) - length + step) / step) * step;
  // Rounded products would often cancel to exactly 0 in a faint bin, whose phase is then 0 / 0.
  const DType exact = window ? DType::float64 : x->dtype();
  Expr frames =
      emit("Gather", {cast(x, exact), unsqueeze(starts, {1}) + positions(length)}, {{"axis", 1}});
  if (window) frames = frames * unsqueeze(cast(window, exact), {1});
  const Expr y =
      emit("DFT", {frames, {}, step.scalar(2)}, {{"onesided", keeps_one_side(c.attributes)}});
  return {cast(y, x->dtype())};
}

Types infer_mel_weights(const Signature& call) {
  const Dim length = as_size(one_entry(call, 1));
  return {{dtype_attribute(call.attributes, "output_datatype", DType::float32),
           Shape{as_size(length / 2 + 1), as_size(one_entry(call, 0))}}};
}

}  // namespace

void register_spectral(Registry& registry) {
  register_op(registry, {.name = "DFT",
                         .since = 17,
                         .inputs = {"x", "length?", "axis?"},
                         .defaults = Attributes::defaults<attr::Dft>(),
                         .infer = infer_dft,
                         .gradient = dft_gradient,
                         .static_inputs = {1, 2}});
  register_op(registry, {.name = "STFT",
                         .since = 17,
                         .inputs = {"x", "step", "window?", "length?"},
                         .infer = infer_stft,
                         .decompose = decompose_stft,
                         .static_inputs = {1, 3}});
  register_op(registry, {.name = "MelWeightMatrix",
                         .since = 17,
                         .inputs = {"bins", "length", "rate", "lowest", "highest"},
                         .infer = infer_mel_weights,
                         .static_inputs = {0, 1, 2, 3, 4}});
}

}  // namespace ops
}  // namespace solder
