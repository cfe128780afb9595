// f(x) = x: ops that copy, and Dropout outside training.
#include <algorithm>
#include <cmath>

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

/// Of the same size, only a slice that runs backwards is another tensor.
Rewrite bypass_slice(const Match& m) {
  const std::optional<Ints> steps = m["steps"] ? m["steps"].type().ints() : Ints();
  const auto is_forward = [](int64_t step) { return step > 0; };
  return steps && std::ranges::all_of(*steps, is_forward) ? bypass(m) : Rewrite();
}

Rewrite bypass_pad(const Match& m) {
  const std::optional<Ints> pads = m["pads"].type().ints();
  return pads && std::ranges::count(*pads, 0) == std::ssize(*pads) ? bypass(m) : Rewrite();
}

/// x + 0 turns -0 into 0, and so does x - (-0).
Rewrite bypass_zero(const Match& m) {
  const double zero = m.number("zero");
  const bool keeps_sign = !is_float(m["x"]->dtype()) || std::signbit(zero) == m.root().is("Add");
  return zero == 0 && keeps_sign ? bypass(m) : Rewrite();
}

/// Here `x` is the updates.
Rewrite bypass_scatter(const Match& m) {
  const Expr rows = m["rows"];
  if (!provably_same(m["x"].type(), m["data"].type()) || !rows.type().shape || rows.rank() != 2 ||
      rows.type().dim(1) != 1)
    return {};
  if (m["count"]) return bypass(m);
  const Tensor* listed = rows->constant();
  for (int64_t i = 0; listed && i < listed->size(); ++i) {
    if (listed->int_at(i) != i) return {};
  }
  return listed ? bypass(m) : Rewrite();
}

}  // namespace

Pass identities() {
  const Pat x = var("x");
  const Pat shape = var("shape");
  const Pat axes = maybe_var("axes");
  const Pat zero = scalar("zero");
  const Pat each_row = view(op("Range", {0.0, var("count"), 1}), "column").as("rows");
  const Pat copy =
      op("Identity", {x}) || op("Cast", {x}).with_any("to") || op("CastLike", {x, var("like")}) ||
      op("Reshape", {x, shape}).with_any("allowzero") || op("Flatten", {x}).with_any("axis") ||
      op("Expand", {x, shape}) || op("Concat", {x}).with_any("axis") || op("Sum", {x}) ||
      op("Tile", {x, shape}) || x * 1 || x / 1 || Pow(x, 1);
  return rule_pass(
      "identities", "Remove ops that return their input unchanged",
      {{"copy", copy, bypass},
       {"transpose", Transpose(x).with_any("perm"), bypass_transpose},
       {"whole_slice", op("Slice", {x, var("starts"), var("ends"), axes, maybe_var("steps")}),
        bypass_slice},
       {"one_part", op("Split", {x, maybe_var("sizes")}).with_any("axis"),
        [](const Match& m) { return m.root().outputs().size() == 1 ? bypass(m) : Rewrite(); }},
       {"no_padding", op("Pad", {x, var("pads"), maybe_var("fill"), axes}).with_any("mode"),
        bypass_pad},
       {"zero", x + zero || x - zero, bypass_zero},
       {"whole_scatter", op("ScatterND", {var("data"), each_row || var("rows"), x}),
        bypass_scatter},
       {"cast_like", op("CastLike", {x, var("like")}), [](const Match& m) {
          return is_numeric(m["like"]->dtype()) && m["x"]->dtype() != m["like"]->dtype()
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
