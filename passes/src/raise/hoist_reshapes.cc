// reshape(f(... view(x))) -> f(... reshape(x)), where each f works on rows. The reshapes with which
// an exporter flattens around linear layers or a softmax then meet, and cancel. So do transposes
// that leave the rows whole.
#include "builtin.h"
#include "solder/ir/op_attributes.h"
#include "solder/ir/op_geometry.h"

namespace solder::passes {
namespace {

bool works_on_rows(const Node& node) {
  if (node.is("Softmax")) return node.attributes().as<attr::Axis>().axis == -1;
  return node.is("Linear") || node.is("Gelu") || node.is("Relu") || node.is("Swish") ||
         node.is("Dropout");
}

Rewrite hoist(const Match& m) {
  const Node& row_op = m.node("rows");
  const Node* source = &row_op;
  while (source && works_on_rows(*source)) source = source->input(0)->producer();
  const Type& before = row_op.input(0)->type();
  const Type& between = m["rows"].type();
  const Type& after = m.root().output()->type();
  const bool meets_another = source && source != &row_op && source->def() &&
                             (source->def()->is_view || source->is("Transpose"));
  if (!meets_another || !before.shape || !between.shape || !after.shape ||
      std::min(before.rank(), after.rank()) == 0)
    return {};

  Exprs inputs = m["x"].builder()(row_op.inputs());
  if (m.root().is("Transpose")) {
    // A dropout's mask goes by the order of the elements.
    const Ints order = permutation(m.root().attributes(), after.rank());
    if (order.back() != after.rank() - 1 || row_op.is("Dropout") ||
        m["x"].value() != row_op.input(0))
      return {};
    inputs[0] = transpose(m["x"], order);
  } else {
    Shape shape = after.dims();
    if (std::exchange(shape.back(), before.dim(-1)) != between.dim(-1)) return {};
    inputs[0] = reshaped(m["x"], shape, m);
  }
  return inputs[0] ? emit(row_op.op(), inputs, row_op.attributes()) : Rewrite();
}

}  // namespace

Pass hoist_reshapes() {
  const auto any = [](const char* name) {
    return op(name,
              {view(var("x"), "inner shape") || var("x"), maybe_var("second"), maybe_var("third")})
        .with_any_attributes();
  };
  const Pat rows = (any("Linear") || any("Gelu") || any("Relu") || any("Swish") || any("Dropout") ||
                    any("Softmax"))
                       .as("rows");
  std::vector<Rule> rules = layout_rules();
  rules.push_back({"hoist_reshape",
                   op("Reshape", {rows, var("shape")}).with_any("allowzero") ||
                       Transpose(rows).with_any("perm"),
                   hoist});
  return rule_pass("hoist_reshapes", "Cancel the reshapes around linear layers", std::move(rules),
                   {"raise_linear", "raise_gelu", "raise_swish"});
}

}  // namespace solder::passes
