// reshape(f(... view(x))) -> f(... reshape(x)), where each f works on rows. The reshapes with which
// an exporter flattens around linear layers then meet, and cancel.
#include "builtin.h"
#include "solder/ir/op.h"

namespace solder::passes {
namespace {

bool works_on_rows(const Node& node) {
  return node.is("Linear") || node.is("Gelu") || node.is("Relu") || node.is("Swish") ||
         node.is("Dropout");
}

Rewrite hoist(const Match& m) {
  const Node& row_op = m.node("rows");
  const Node* source = &row_op;
  while (source && works_on_rows(*source)) source = source->input(0)->producer();
  const Type& before = m["x"].type();
  const Type& between = m["rows"].type();
  const Type& after = m.root().output()->type();
  if (!source || !source->def() || !source->def()->is_view || !before.shape || !between.shape ||
      !after.shape || std::min(before.rank(), after.rank()) == 0 ||
      after.dim(-1) != between.dim(-1)) {
    return {};
  }
  Shape shape = after.dims();
  shape.back() = before.dim(-1);
  Exprs inputs = m["x"].builder()(row_op.inputs());
  inputs[0] = reshaped(m["x"], shape, m.root());
  return inputs[0] ? emit(row_op.op(), inputs, row_op.attributes()) : Rewrite();
}

}  // namespace

Pass hoist_reshapes() {
  const auto any = [](const char* name) {
    return op(name, {var("x"), maybe_var("second"), maybe_var("third")}).with_any_attributes();
  };
  const Pat rows =
      (any("Linear") || any("Gelu") || any("Relu") || any("Swish") || any("Dropout")).as("rows");
  std::vector<Rule> rules = layout_rules();
  rules.push_back(
      {"hoist_reshape", op("Reshape", {rows, var("shape")}).with_any("allowzero"), hoist});
  return rule_pass("hoist_reshapes", "Cancel the reshapes around linear layers", std::move(rules),
                   {"raise_linear", "raise_gelu", "raise_swish"});
}

}  // namespace solder::passes
