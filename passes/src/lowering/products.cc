// What a library's matrix product does better when it is asked in another way.
#include <array>

#include "lowering/sweep.h"
#include "solder/ir/gradient.h"
#include "solder/ir/op_attributes.h"

namespace solder::passes {
namespace {

/// Rows of 16-bit results reach the fast kernels only in multiples of 16 bytes.
class Padder {
 public:
  explicit Padder(const LoweringTarget& /*target*/) {}

  static bool concerns(const Node& node) {
    constexpr int64_t kNarrowest = 256;
    if (!node.is("Linear") && !node.is("LinearGrad")) return false;
    const Type& w = node.input(first_input(node) + 1)->type();
    if (!w.is_static() || !is_half(w.dtype) || !node.input(0) || !node.input(0)->type().shape)
      return false;
    const int64_t width = w.dim(axis_of(node)).value();
    return width > kNarrowest && width % kMultiple != 0;
  }

  Exprs rewrite(Builder& builder, const Node& node, const Node& /*sized*/) {
    const size_t first = first_input(node);
    const int64_t axis = axis_of(node);
    const int64_t width = node.input(first + 1)->type().dim(axis).value();
    const Expr x = builder(node.input(first));
    const Expr w = padded(builder(node.input(first + 1)), axis);
    const Expr b = padded(builder(node.input(first + 2)), 0);
    if (!is_grad(node)) return {slice(emit("Linear", {x, w, b}, node.attributes()), -1, 0, width)};
    const Expr dy = builder(node.input(0));
    const Expr sizes =
        concat({sizes_of(x, 0, x.rank() - 1), x.ints({kMultiple - width % kMultiple})});
    Exprs dx =
        emit("LinearGrad", {concat({dy, emit("Expand", {dy.scalar(0), sizes})}, -1), {}, x, w, b},
             node.attributes(), node.spec().outputs);
    for (size_t slot = 1; slot < dx.size(); ++slot) {
      if (dx[slot]) dx[slot] = slice(dx[slot], slot == 1 ? axis : 0, 0, width);
    }
    return dx;
  }

 private:
  static constexpr int64_t kMultiple = 8;

  static int64_t axis_of(const Node& node) {
    return node.attributes().as<attr::Linear>().transposed ? 0 : 1;
  }

  /// Both directions share it.
  Expr padded(Expr x, int64_t axis) {
    if (!x) return {};
    Value*& result = padded_[{x.value(), axis}];
    if (!result) {
      Ints sizes = x.type().sizes();
      sizes[axis] = kMultiple - sizes[axis] % kMultiple;
      result = concat({x, x.literal(Tensor(x->dtype(), sizes))}, axis).value();
    }
    return x.builder()(result);
  }

  std::map<std::pair<const Value*, int64_t>, Value*> padded_;
};

/// The Linear that gives `x` and nothing else, or null.
Node* sole_linear(const Value* x) {
  Node* linear = x->producer();
  return linear && linear->is("Linear") && x->uses().size() == 1 ? linear : nullptr;
}

/// That Linear and `node` as one op.
std::optional<NodeSpec> with_epilogue(const Node& linear, const Node& node, size_t slot) {
  NodeSpec spec = linear.spec();
  spec.name = node.name();
  if (node.is("Gelu") && node.attributes().as<attr::Gelu>().approximate == "tanh") {
    spec.op = "FusedLinearActivation";
    spec.attributes.set("activation", "gelu_tanh");
    return spec;
  }
  if (!node.is("Add") || !provably_same(node.input(0)->type(), node.input(1)->type()))
    return std::nullopt;
  spec.op = "FusedLinearResidual";
  spec.inputs.resize(3);
  spec.inputs.push_back(node.input(1 - slot));
  return spec;
}

bool join_epilogue(Graph& graph, Node& node, const LoweringTarget& target) {
  for (size_t slot = 0; slot < node.inputs().size(); ++slot) {
    Node* linear = sole_linear(node.input(slot));
    const DType dtype = node.output()->dtype();
    if (!linear || (dtype != DType::float32 && !is_half(dtype)) ||
        !(target.crosses_nodes || target.have_one_source(*linear, node)))
      continue;
    std::optional<NodeSpec> spec = with_epilogue(*linear, node, slot);
    if (!spec) continue;
    Node* joined = graph.add_node(*std::move(spec));
    graph.place_at(joined, node);
    graph.rename(joined->output(), node.output()->name());
    graph.replace_all_uses(node.output(), joined->output());
    graph.announce({"join_epilogues", std::array{linear, &node}, std::array{joined},
                    std::array{std::pair(node.output(), joined->output())}});
    graph.erase(&node);
    graph.erase(linear);
    return true;
  }
  return false;
}

}  // namespace

Pass pad_products(const LoweringTarget& target) {
  return lowering_pass_with<Padder>(
      {.name = "pad_products",
       .summary = "Pad a wide 16-bit product, such as a vocabulary's, to a multiple of 8 columns"},
      target);
}

Pass join_epilogues(const LoweringTarget& target) {
  return {.name = "join_epilogues",
          .summary = "Leave a residual or a tanh GELU to the product before it",
          .run =
              [target](Graph& graph, PassReport& report) {
                for (Node* node : graph.nodes()) {
                  if ((node->is("Add") || node->is("Gelu")) && node->output())
                    report.rewrites += join_epilogue(graph, *node, target) ? 1 : 0;
                }
              },
          .repeats = true};
}

}  // namespace solder::passes
