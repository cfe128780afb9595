// f(x) = x: ops that copy, and Dropout outside training.
#include <algorithm>

#include "builtin.h"
#include "solder/ir/op_geometry.h"

namespace solder::passes {
namespace {

Rewrite bypass(const Match& m) {
  const Expr x = m["x"];
  const Value& y = *m.root().output();
  // A value has one name, so an output that copies an input or another output needs its node.
  const bool has_fixed_name = !x->producer() || x->is_output();
  const bool names_output = y.is_output() && has_fixed_name;
  return provably_same(x.type(), y.type()) && !names_output ? x : Rewrite();
}

Rewrite bypass_transpose(const Match& m) {
  if (!m["x"].type().shape) return {};
  return std::ranges::is_sorted(permutation(m.root().attributes(), m["x"].rank())) ? bypass(m)
                                                                                   : Rewrite();
}

}  // namespace

Pass identities() {
  const Pat x = var("x");
  const Pat shape = var("shape");
  // x + 0 is not here: it turns -0 into 0.
  const Pat copy = op("Identity", {x}) || op("Cast", {x}).with_any("to") ||
                   op("CastLike", {x, var("like")}) ||
                   op("Reshape", {x, shape}).with_any("allowzero") ||
                   op("Flatten", {x}).with_any("axis") || op("Expand", {x, shape}) ||
                   op("Concat", {x}).with_any("axis") || op("Sum", {x}) || x * 1 || x / 1;
  return rule_pass("identities", "Remove ops that return their input unchanged",
                   {{"copy", copy, bypass},
                    {"transpose", Transpose(x).with_any("perm"), bypass_transpose},
                    {"cast_like", op("CastLike", {x, var("like")}), [](const Match& m) {
                       return is_numeric(m["like"]->dtype()) &&
                                      m["x"]->dtype() != m["like"]->dtype()
                                  ? cast(m["x"], m["like"]->dtype())
                                  : Rewrite();
                     }}});
}

Pass inference_dropout() {
  const Pat dropout = Dropout(var("x"), maybe_var("ratio"), maybe_var("training")).with_any("seed");
  const auto rewrite = [](const Match& m) {
    return may_drop(signature_of(m.root())) ? Rewrite() : bypass(m);
  };
  return rule_pass("inference_dropout", "Remove Dropout that is not training, or has ratio 0",
                   {{"inference_dropout", dropout, rewrite}});
}

}  // namespace solder::passes
