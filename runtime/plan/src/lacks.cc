#include "lacks.h"

#include <map>

#include "solder/ir/bodies.h"
#include "solder/passes/sequences.h"

namespace solder {
namespace {

using Counts = std::map<std::string, int>;

std::vector<Type> types_of_present(std::span<Value* const> values) {
  std::vector<Type> types;
  for (const Value* value : values) {
    if (value) types.push_back(value->type());
  }
  return types;
}

/// Empty if the op has no bodies.
std::vector<Graph> bodies_to_run(const Graph& graph, const Node& node) {
  std::vector<Graph> bodies;
  const bool is_standard = node.foreign().domain.empty();
  std::vector<Type> arguments = types_of_present(node.inputs());
  if (is_standard && node.op() == "If") {
    arguments.erase(arguments.begin());
    for (const char* branch : {"then_branch", "else_branch"})
      bodies.push_back(subgraph_of(graph, node, branch, arguments));
  } else if (is_standard && (node.op() == "Loop" || node.op() == "Scan")) {
    arguments.clear();
    for (const Value* input : node.inputs())
      arguments.push_back({input ? input->dtype() : DType::undefined});
    bodies.push_back(subgraph_of(graph, node, "body", arguments));
  } else if (std::optional<Graph> body = function_body(graph, node, arguments)) {
    bodies.push_back(*std::move(body));
  }
  return bodies;
}

void count_lacks(const Graph& graph, Counts& counts) {
  for (const Node* node : graph.nodes()) {
    if (node->def() || is_sequence_op(*node)) continue;
    std::vector<Graph> bodies;
    try {
      bodies = bodies_to_run(graph, *node);
    } catch (const Error&) {
      continue;  // It has a body, for types that are not known here.
    }
    const std::string& domain = node->foreign().domain;
    if (bodies.empty()) ++counts[domain.empty() ? node->op() : domain + "." + node->op()];
    for (const Graph& body : bodies) count_lacks(body, counts);
  }
}

}  // namespace

void refuse_with_all_lacks(const Unsupported& first, const std::vector<const Graph*>& graphs) {
  Counts counts;
  for (const Graph* graph : graphs) count_lacks(*graph, counts);
  if (counts.size() < 2) throw Error(first.what());
  std::vector<std::string> list;
  for (const auto& [op, count] : counts)
    list.push_back(count == 1 ? op : str("{} ({} nodes)", op, count));
  fail("{}. In all, Solder lacks {}", first.what(), join(list));
}

}  // namespace solder
