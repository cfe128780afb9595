// Where PyTorch passes no gradient, though the exported ops would.
#include "solder/ir/builder.h"
#include "solder/ir/io.h"
#include "training/findings.h"

namespace solder::passes {
namespace {

/// The root of a sum or a mean, as exporters spell a norm, a distance or a deviation.
bool is_spelled_norm(const Node& node) {
  const double power = node.is("Pow") ? node.input(1)->scalar().value_or(1) : 1;
  if (!node.is("Sqrt") && !(power > 0 && power < 1)) return false;
  const Node* sum = node.input(0)->producer();
  while (sum && (sum->is("Mul") || sum->is("Div"))) sum = sum->input(0)->producer();
  return sum && (sum->is("ReduceSum") || sum->is("ReduceMean") || sum->is("ReduceSumSquare"));
}

/// Where `is_cut`, readers of `value` take it for a constant.
Expr cut_where(Expr is_cut, Expr value) { return where(is_cut, emit("Detach", {value}), value); }

void cut_operand_at(Builder& builder, Node* node, Expr number) {
  const Expr x = builder(node->input(0));
  point(builder.graph(), {node, 0}, cut_where(emit("Equal", {x, number}), x).value());
}

void cut_padding(Builder& builder, const Findings::Padding& padding) {
  const Expr rows = builder(padding.lookup->output());
  const Expr indices = builder(padding.lookup->input(1));
  const std::vector<Use> readers(rows->uses().begin(), rows->uses().end());
  const Expr is_padding =
      emit("Equal", {indices, indices.scalar(static_cast<double>(padding.row))});
  const Expr result = cut_where(unsqueeze(is_padding, {-1}), rows);
  for (const Use& use : readers) point(builder.graph(), use, result.value());
}

/// The reduction sees only the first of the elements that tie.
void cut_ties(Builder& builder, const Findings::Pick& pick) {
  const Expr x = builder(pick.reduction->input(0));
  const Attributes along = {{"axis", pick.axis}};
  const Expr first = emit(pick.reduction->is("ReduceMax") ? "ArgMax" : "ArgMin", {x}, along);
  point(builder.graph(), {pick.reduction, 0}, emit("GatherElements", {x, first}, along).value());
}

}  // namespace

void cut_gradients(Graph& graph, const Findings& findings) {
  Builder builder(graph);
  for (const Use& use : findings.detached) {
    if (const Expr x = builder(use.node->input(use.index)); is_float(x->dtype()))
      point(graph, use, emit("Detach", {x}).value());
  }
  for (const auto& padding : findings.paddings) cut_padding(builder, padding);
  for (const auto& pick : findings.picks) cut_ties(builder, pick);
  for (Node* clamp : findings.clamps) cut_operand_at(builder, clamp, builder(clamp->input(1)));
  if (producer_of(graph) != "pytorch") return;
  for (Node* node : graph.nodes()) {
    if (is_spelled_norm(*node)) cut_operand_at(builder, node, builder(node->input(0)).scalar(0));
  }
}

}  // namespace solder::passes
