// f(x) -> the nodes of f, for a local function. If(true) -> the nodes of its then_branch.
#include <algorithm>

#include "builtin.h"
#include "solder/ir/bodies.h"
#include "solder/ir/recurrence.h"

namespace solder::passes {
namespace {

Obstacle noted_in(PassReport& report) {
  return [&report](const Node& node, const std::string& reason) {
    report.declined.push_back({report.pass, to_string(node), reason});
  };
}

bool is_if(const Node& node) { return node.op() == "If" && node.foreign().domain.empty(); }

Replacement branch_of(const Graph& graph, const Node& node, bool is_true) {
  const std::string_view taken = is_true ? "then_branch" : "else_branch";
  for (const Body& body : node.foreign().bodies) {
    if (body.attribute != taken && std::ranges::any_of(all_nodes(*body.graph), &Node::is_kept))
      fail("its {} has a node that is kept", body.attribute);
  }
  const Values captured(node.inputs().begin() + 1, node.inputs().end());
  std::vector<Type> types;
  for (const Value* value : captured) types.push_back(value->type());
  Graph branch = subgraph_of(graph, node, taken, types);
  for (const Value* source : branch.sources()) {
    if (source->origin() == Origin::opaque) fail("{} is stored in an unsupported form", *source);
  }
  branch.remove_outputs([&](const Graph::Output& output) {
    return !node.output(static_cast<size_t>(&output - branch.outputs().data()));
  });
  return Replacement{std::move(branch), captured};
}

std::optional<Replacement> taken_branch(const Graph& graph, const Node& node) {
  if (!is_if(node)) return std::nullopt;
  const std::optional<Ints> condition = node.input(0)->type().ints();
  const std::optional<double> constant = node.input(0)->scalar();
  if (!constant && (!condition || condition->size() != 1)) return std::nullopt;
  return branch_of(graph, node, constant ? *constant != 0 : condition->front() != 0);
}

/// As where PyTorch squeezes an axis that may not be 1.
bool chooses_a_rank(const Node& node) {
  const std::vector<Body>& bodies = node.foreign().bodies;
  if (!is_if(node) || node.is_kept() || bodies.size() != 2) return false;
  return !std::ranges::equal(bodies[0].graph->outputs(), bodies[1].graph->outputs(),
                             [](const Graph::Output& a, const Graph::Output& b) {
                               const Type &x = a.value->type(), &y = b.value->type();
                               return !x.shape || !y.shape || x.rank() == y.rank();
                             });
}

/// Only what no runtime takes, which a failure to infer types need not be.
bool has_impossible_rank(const Node* node) {
  if (!node->def() || !node->input(0) || !node->input(0)->type().shape) return false;
  const int64_t rank = node->input(0)->type().rank();
  if (is_recurrent(*node)) return rank != 3;
  if (node->is("Gemm")) return rank != 2;
  if (node->is("Transpose") && node->attributes().has("perm"))
    return rank != std::ssize(node->attributes().get_or("perm", Ints()));
  return (node->is("Conv") || node->is("ConvTranspose")) && node->input(1)->type().shape &&
         rank != node->input(1)->type().rank();
}

/// Whether `graph` fails whenever its node number `index`, an If, takes that side.
bool is_dead_end(Graph graph, size_t index, bool side) {
  const Node* chosen = graph.nodes()[index];
  try {
    inline_nodes(graph, [&](const Node& node) {
      return &node == chosen ? branch_of(graph, node, side) : taken_branch(graph, node);
    });
    return false;
  } catch (const Error&) {
    remove_dead_code(graph);
    return std::ranges::any_of(graph.nodes(), has_impossible_rank);
  }
}

/// An If that can go on from one side only, and that side.
std::pair<const Node*, bool> find_forced_branch(const Graph& graph) {
  int trials_left = 8;  // Each infers the whole graph.
  const std::vector<Node*> nodes = graph.nodes();
  for (size_t i = 0; i < nodes.size() && trials_left > 0; ++i) {
    if (!chooses_a_rank(*nodes[i])) continue;
    --trials_left;
    const bool is_then_dead = is_dead_end(graph, i, true);
    if (is_then_dead != is_dead_end(graph, i, false)) return {nodes[i], !is_then_dead};
  }
  return {};
}

}  // namespace

Pass inline_functions() {
  return {"inline_functions",
          "Put the nodes of a local function in the place of each call",
          {},
          [](Graph& graph, PassReport& report) {
            const LocalFunctions functions(graph);
            report.rewrites = inline_nodes(
                graph, [&](const Node& node) { return replacement_of(node, functions); },
                noted_in(report));
            graph.header().drops_uncalled = true;
          }};
}

Pass inline_branches() {
  return {"inline_branches",
          "Replace an If by the branch that constants or sizes decide on",
          {"fold_constants"},
          [](Graph& graph, PassReport& report) {
            const std::pair forced = find_forced_branch(graph);
            const auto choose = [&](const Node& node) {
              return &node == forced.first ? branch_of(graph, node, forced.second)
                                           : taken_branch(graph, node);
            };
            report.rewrites = inline_nodes(graph, choose, noted_in(report));
          }};
}

}  // namespace solder::passes
