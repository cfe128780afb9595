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
  IntegerEpilogue(Node& product, const LoweringTarget& target) : nodes{&product}, target_(target) {
    using Slot = ScaledIntegerProduct;
    spec.inputs = product.inputs();
    spec.inputs.resize(Slot::count);
    spec.inputs[Slot::offset] = take_operand("Add", &IntegerEpilogue::is_row);
    if (!reader() || !reader()->is("Cast") || reader()->output()->dtype() != DType::float32) return;
    nodes.push_back(reader());
    spec.inputs[Slot::scale] = take_operand("Mul", &IntegerEpilogue::is_row_or_number);
    spec.inputs[Slot::bias] = take_operand("Add", &IntegerEpilogue::is_row);
    take_activation();
    spec.inputs[Slot::residual] = take_operand("Add", &IntegerEpilogue::is_whole);
  }

  std::vector<Node*> nodes;
  NodeSpec spec{.op = "ScaledIntegerProduct"};

 private:
  const Value& result() const { return *nodes.back()->output(); }

  Node* reader() const {
    Node* node = result().uses().size() == 1 ? result().uses()[0].node : nullptr;
    const bool may_join = node && node->output() && !target_.has_own_kernel(*node) &&
                          (target_.crosses_nodes || target_.have_one_source(*nodes[0], *node));
    return may_join ? node : nullptr;
  }

  bool is_row(const Type& x) const {
    return x.rank() > 0 && x.rank() <= result().type().rank() &&
           x.dim(-1) == result().type().dim(-1) && product(x.dims()) == x.dim(-1);
  }
  bool is_row_or_number(const Type& x) const {
    return is_row(x) || (x.rank() <= result().type().rank() && product(x.dims()) == 1);
  }
  bool is_whole(const Type& x) const { return provably_same(x, result().type()); }

  Value* take_operand(std::string_view op, bool (IntegerEpilogue::*fits)(const Type&) const) {
    Node* node = reader();
    if (!node || !node->is(op)) return nullptr;
    Value* other = node->input(node->input(0) == &result() ? 1 : 0);
    if (!other->type().shape || !(this->*fits)(other->type())) return nullptr;
    nodes.push_back(node);
    return other;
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
  const Type& type = product.output()->type();
  if (!type.shape || type.rank() == 0) return false;
  IntegerEpilogue chain(product, target);
  if (!chain.spec.inputs[ScaledIntegerProduct::scale]) return false;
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
