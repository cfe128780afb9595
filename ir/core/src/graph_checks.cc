// The verifier, and the whole-graph sweeps that keep a graph tidy.
#include <algorithm>
#include <unordered_set>

#include "solder/ir/op.h"

namespace solder {
namespace {

std::vector<Type> infer_node(const Node& node) {
  try {
    return infer_call(*node.def(), signature_of(node));
  } catch (const Error& error) {
    fail("{}: {}", node, error.what());
  }
}

void verify_types(const Node& node) {
  const std::vector<Type> types = infer_node(node);
  for (const Value* output : node.outputs()) {
    if (output && contradict(output->type(), types[output->slot()])) {
      fail("{} gives {}, but {} is {}", node, types[output->slot()], *output, output->type());
    }
  }
}

}  // namespace

void Graph::verify() const {
  std::unordered_set<const Value*> own_sources(sources_.size());
  Slots is_visited(nodes_.size());
  const auto is_defined = [&](const Value* value) {
    const Node* node = value->producer_;
    if (!node) return own_sources.contains(value);
    return node->index_ < nodes_.size() && nodes_[node->index_].get() == node &&
           is_visited[node->index_];
  };
  size_t listed_uses = 0;
  size_t real_uses = 0;
  const auto define = [&](const Value* value) {
    if (!value->producer_) own_sources.insert(value);
    listed_uses += value->uses_.size();
  };
  const auto is_linked = [&](const Value* value, Use use, size_t position) {
    ++real_uses;
    return is_defined(value) && position < value->uses_.size() &&
           value->uses_[position].node == use.node && value->uses_[position].index == use.index;
  };

  for (const auto& source : sources_) define(source.get());
  const std::vector<Node*> order = nodes();
  if (order.size() != node_count_) fail("a node reads its own result, or that of an erased node");
  for (Node* node : order) {
    for (size_t i = 0; i < node->inputs().size(); ++i) {
      if (node->input(i) && !is_linked(node->input(i), {node, i}, node->use_positions_[i])) {
        fail("input {} of {} is not a value of this graph", i, *node);
      }
    }
    is_visited[node->index_] = true;
    for (const auto& output : node->owned_) define(output.get());
    if (node->def_) verify_types(*node);
  }

  std::unordered_set<std::string_view> names(inputs_.size());
  for (const Value* input : inputs_) {
    if (input->name_.empty()) fail("an input has no name");
    if (!names.insert(input->name_).second) fail("two inputs are named {}", *input);
  }
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const auto& [name, value, carried, listed] = outputs_[i];
    if (name.empty()) fail("an output has no name");
    if (!is_linked(value, {nullptr, i}, output_use_positions_[i])) {
      fail("output '{}' is not a value of this graph", name);
    }
    if (names.contains(name) && (value->origin_ != Origin::input || value->name_ != name)) {
      fail("'{}' names both an input and a different output", name);
    }
  }
  if (listed_uses != real_uses) fail("a value lists a reader that is not in the graph");
}

size_t remove_dead_code(Graph& graph) {
  const size_t before = graph.node_count();
  std::vector<Node*> nodes = graph.nodes();
  std::ranges::reverse(nodes);
  for (Node* node : nodes) {
    const auto unread = [](const Value* value) { return !value || value->uses().empty(); };
    if (node->foreign().domain.empty() && !node->is_kept() &&
        std::ranges::all_of(node->outputs(), unread)) {
      graph.erase(node);
    }
  }
  graph.release_unused();
  return before - graph.node_count();
}

std::vector<const Node*> all_nodes(const Graph& graph) {
  std::vector<const Node*> all;
  for (const Node* node : graph.nodes()) {
    all.push_back(node);
    for (const Body& body : node->foreign().bodies)
      std::ranges::copy(all_nodes(*body.graph), std::back_inserter(all));
  }
  return all;
}

void infer_types(Graph& graph, const Node& node) {
  std::vector<Type> types = infer_node(node);
  for (Value* output : node.outputs()) {
    if (!output) continue;
    Type& type = types[output->slot()];
    if (type.dtype == DType::undefined) type.dtype = output->dtype();
    if (!type.shape) type.shape = output->type().shape;
    graph.set_type(output, std::move(type));
  }
}

void infer_types(Graph& graph) {
  for (const Node* node : graph.nodes()) {
    if (node->def()) infer_types(graph, *node);
  }
}

}  // namespace solder
