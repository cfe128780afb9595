// [activation](float(MatMulInteger(a, b)) · scale [+ bias]) [+ residual] -> FusedIntegerLinear
#include "fusion/stages.h"
#include "solder/ir/integer_ops.h"

namespace solder::passes {
namespace {

Rewrite fuse_integer_linear(const Match& m) {
  using Op = FusedIntegerLinear;
  if (m["real"]->dtype() != DType::float32) return {};
  for (const auto& [name, slot] :
       {std::pair("scale", Op::scale), {"bias", Op::bias}, {"residual", Op::residual}}) {
    if (m[name] && !Op::is_plain(slot, m[name].type(), m["real"].type())) return {};
  }
  Attributes attributes;
  if (m["activation"]) read_activation(m.node("activation"), attributes);
  return emit("FusedIntegerLinear",
              {m["a"], m["b"], m["a_zero"], m["b_zero"], {}, m["scale"], m["bias"], m["residual"]},
              attributes);
}

}  // namespace

Pass fused_integer_linear() {
  const Pat sums =
      op("MatMulInteger", {var("a"), var("b"), maybe_var("a_zero"), maybe_var("b_zero")});
  const Pat scaled = op("Cast", {sums}).with_any_attributes().as("real") * var("scale");
  const Pat layer = scaled + var("bias") || scaled;
  const Pat y = activation(layer) || layer;
  return rule_pass("fused_integer_linear",
                   "Fuse an integer product, its scale, bias, activation and residual",
                   {{"integer_linear", y + var("residual") || y, fuse_integer_linear}},
                   {"raise_gelu", "raise_swish"});
}

}  // namespace solder::passes
