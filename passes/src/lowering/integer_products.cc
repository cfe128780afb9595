// activation(float(MatMulInteger(a, b) + offset) · scale + bias) + residual -> one node.
#include <array>
#include <ranges>

#include "fusion/stages.h"
#include "lowering/sweep.h"
#include "solder/ir/integer_ops.h"

namespace solder::passes {
namespace {

/// Follows a product's result through the nodes that alone read it.
class IntegerEpilogue {
 public:
  using Op = FusedIntegerLinear;

  IntegerEpilogue(Node& product, const LoweringTarget& target) : nodes{&product}, target_(target) {
    spec.inputs = product.inputs();
    spec.inputs.resize(Op::count);
    take_operand("Add", Op::offset);
    if (!reader() || !reader()->is("Cast") || reader()->output()->dtype() != DType::float32) return;
    nodes.push_back(reader());
    take_operand("Mul", Op::scale);
    take_operand("Add", Op::bias);
    take_activation();
    take_operand("Add", Op::residual);
  }

  std::vector<Node*> nodes;
  NodeSpec spec{.op = "FusedIntegerLinear"};

 private:
  const Value& result() const { return *nodes.back()->output(); }

  Node* reader() const {
    Node* node = result().uses().size() == 1 ? result().uses()[0].node : nullptr;
    const bool may_join = node && node->output() && !target_.has_own_kernel(*node) &&
                          (target_.crosses_nodes || target_.have_one_source(*nodes[0], *node));
    return may_join ? node : nullptr;
  }

  void take_operand(std::string_view op, Op::Slot slot) {
    Node* node = reader();
    if (!node || !node->is(op)) return;
    Value* other = node->input(node->input(0) == &result() ? 1 : 0);
    if (!Op::is_plain(slot, other->type(), result().type())) return;
    nodes.push_back(node);
    spec.inputs[slot] = other;
  }

  void take_activation() {
    Node* node = reader();
    if (!node || !(node->is("Relu") || node->is("Gelu") || node->is("Swish"))) return;
    read_activation(*node, spec.attributes);
    nodes.push_back(node);
  }

  const LoweringTarget& target_;
};

bool join_integer_epilogue(Graph& graph, Node& product, const LoweringTarget& target) {
  IntegerEpilogue chain(product, target);
  if (!chain.spec.inputs[FusedIntegerLinear::scale]) return false;
  const Node& last = *chain.nodes.back();
  chain.spec.name = product.name();
  Node* joined = graph.add_node(std::move(chain.spec));
  graph.place_at(joined, last);
  graph.rename(joined->output(), last.output()->name());
  graph.replace_all_uses(last.output(), joined->output());
  graph.announce({"scale_integer_products", chain.nodes, std::array{joined},
                  std::array{std::pair(last.output(), joined->output())}});
  for (Node* node : std::views::reverse(chain.nodes)) graph.erase(node);
  return true;
}

}  // namespace

// It comes once all is decomposed, so the device has a kernel for each product that is left.
Pass scale_integer_products(const LoweringTarget& target) {
  return {
      .name = "scale_integer_products",
      .summary =
          "Leave a scale, a bias, an activation and a residual to the integer product before them",
      .run =
          [target](Graph& graph, PassReport& report) {
            for (Node* node : graph.nodes()) {
              if (node->is("MatMulInteger") && node->output() && !target.has_own_kernel(*node))
                report.rewrites += join_integer_epilogue(graph, *node, target) ? 1 : 0;
            }
          },
      .waits = true};
}

}  // namespace solder::passes
