// f(x) -> the nodes of f, for a local function. If(true) -> the nodes of its then_branch.
#include <algorithm>

#include "builtin.h"
#include "solder/ir/bodies.h"

namespace solder::passes {
namespace {

Obstacle noted_in(PassReport& report) {
  return [&report](const Node& node, const std::string& reason) {
    report.declined.push_back({report.pass, to_string(node), reason});
  };
}

std::optional<Replacement> taken_branch(const Graph& graph, const Node& node) {
  if (node.op() != "If" || !node.foreign().domain.empty()) return std::nullopt;
  const std::optional<Ints> condition = node.input(0)->type().ints();
  const std::optional<double> constant = node.input(0)->scalar();
  if (!constant && (!condition || condition->size() != 1)) return std::nullopt;
  const bool is_true = constant ? *constant != 0 : condition->front() != 0;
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
            report.rewrites = inline_nodes(
                graph, [&](const Node& node) { return taken_branch(graph, node); },
                noted_in(report));
          }};
}

}  // namespace solder::passes
