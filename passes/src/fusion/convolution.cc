// batch_norm(conv(x, w, b))        -> conv(x, w·f, (b - mean)·f + shift), with f = scale /
// √(variance + ε) activation(conv(x) [+ residual]) -> FusedConvolution(x, w, b, residual)
#include "fusion/stages.h"
#include "solder/ir/op_attributes.h"

namespace solder::passes {
namespace {

/// Exporters spell a missing bias as zeros.
Pat convolution(const char* name) {
  return op(name, {var("x"), var("w"), Expand(0.0, var("zeros")) || maybe_var("b")})
      .with_any_attributes()
      .as("conv");
}

Rewrite fold_norm(const Match& m) {
  const Node& conv = m.node("conv");
  for (const char* name : {"w", "scale", "shift", "mean", "variance"}) {
    if (!m[name]->constant()) return decline("{} is not a constant", *m[name].value());
  }
  const bool is_transposed = conv.is("ConvTranspose");
  if (is_transposed && conv.attributes().as<attr::Convolution>().group != 1)
    return decline("it is transposed and grouped");
  const DType dtype = m["w"]->dtype();
  const auto wide = [&](const char* name) {
    return cast(m[name], is_half(dtype) ? DType::float32 : dtype);
  };
  const Expr factor =
      wide("scale") /
      emit("Sqrt", {wide("variance") + m.root().attributes().as<attr::Epsilon>().epsilon});
  Ints along(m["w"].rank(), 1);
  along[is_transposed ? 1 : 0] = -1;
  const Expr bias = (m["b"] ? wide("b") - wide("mean") : -wide("mean")) * factor + wide("shift");
  return emit(conv.op(),
              {m["x"], cast(wide("w") * reshape(factor, along), dtype), cast(bias, dtype)},
              conv.attributes());
}

Rewrite fuse(const Match& m) {
  Attributes attributes = m.node("conv").attributes();
  if (m["activation"]) read_activation(m.node("activation"), attributes);
  for (const char* bound : {"min", "max"}) {
    if (m[bound]) attributes.set(bound, as_float32(m, bound));
  }
  if (m["residual"] && contradict(m["residual"].type(), m["conv"].type()))
    return decline("its residual broadcasts");
  return emit("FusedConvolution", {m["x"], m["w"], m["b"], m["residual"]}, attributes);
}

}  // namespace

Pass fold_batch_norm() {
  const Pat norm =
      op("BatchNormalization", {convolution("Conv") || convolution("ConvTranspose"), var("scale"),
                                var("shift"), var("mean"), var("variance")})
          .with_any("epsilon")
          .with_any("momentum");
  return rule_pass("fold_batch_norm", "Fold BatchNormalization into the convolution before it",
                   {{"fold_batch_norm", norm, fold_norm}}, cleaning_passes());
}

Pass fused_convolution() {
  const Pat sum = convolution("Conv") + var("residual");
  const Pat y = sum || convolution("Conv");
  return rule_pass(
      "fused_convolution", "Fuse convolution, residual and activation",
      {{"convolution", activation(y) || op("Clip", {y, maybe_var("min"), maybe_var("max")}) || sum,
        fuse}},
      {"fold_batch_norm", "raise_gelu", "raise_swish"});
}

}  // namespace solder::passes
