// Putting the nodes of a body or a function in the place of the node that runs them.
#include <algorithm>
#include <array>
#include <ranges>

#include "body_copies.h"
#include "body_types.h"
#include "size_proofs.h"
#include "solder/ir/bodies.h"
#include "solder/ir/op.h"

namespace solder {
namespace {

class NodeInliner {
 public:
  explicit NodeInliner(Graph& graph) : graph_(graph), refiner_(graph) {}

  TypeRefiner& refiner() { return refiner_; }

  /// Returns the new nodes. If it throws an `Error`, nothing has changed.
  std::vector<Node*> replace(Node& node, const Replacement& replacement) {
    Copies copies;
    const Graph typed = typed_for_arguments(replacement, copies);
    const auto is_present = [](const Value* output) { return output != nullptr; };
    if (std::ranges::count_if(node.outputs(), is_present) != std::ssize(typed.outputs()))
      fail("its outputs do not fit its body");
    // Their masks depend on the place from which they are called.
    for (const Node* inner : all_nodes(typed)) {
      if (inner->def() && !is_pure(*inner)) fail("inlining would change the draws of {}", *inner);
    }

    std::vector<Node*> added = copy_nodes(typed, graph_, copies);
    std::set<const Value*> nameless;
    for (Node* copy : added) {
      graph_.place_at(copy, node);
      if (!copy->name().empty()) graph_.rename(copy, replacement.prefix + copy->name());
      for (Value* output : copy->outputs() | std::views::filter(is_present)) {
        if (!output->name().empty()) graph_.rename(output, replacement.prefix + output->name());
        nameless.insert(output);
      }
    }
    std::vector<std::pair<Value*, Value*>> replaced;
    for (Value* old : node.outputs() | std::views::filter(is_present)) {
      Value* value = copies.at(typed.outputs()[replaced.size()].value);
      if (nameless.erase(value) > 0) inherit(*old, value);
      graph_.replace_all_uses(old, value);
      replaced.emplace_back(old, value);
    }
    graph_.announce({.removed = std::array{&node}, .added = added, .replaced = replaced});
    graph_.erase(&node);
    return added;
  }

 private:
  /// `arguments` gets the outer value for each that stands in for one.
  Graph typed_for_arguments(const Replacement& replacement, Copies& arguments) {
    Graph typed(graph_.registry());
    typed.header().opset = graph_.header().opset;
    Copies copies;
    for (size_t i = 0; i < replacement.graph.inputs().size(); ++i) {
      Value* outer = replacement.arguments.at(i);
      const Value* input = replacement.graph.inputs()[i];
      arguments[copies[input] = stand_in_for(*outer, typed, input->name())] = outer;
    }
    copy_whole(replacement.graph, typed, copies);
    refiner_.refine(typed);
    return typed;
  }

  void inherit(const Value& old, Value* value) {
    graph_.rename(value, old.name());
    graph_.set_carried(value, old.carried());
    Type type = value->type();
    if (type.dtype == DType::undefined) type.dtype = old.dtype();
    if (!type.shape) type.shape = old.type().shape;
    graph_.set_type(value, std::move(type));
  }

  Graph& graph_;
  TypeRefiner refiner_;
};

/// Unlike `prove_sizes`, it keeps the graph's nodes and its watcher.
void add_proven_sizes(Graph& graph) {
  Graph proven = graph;
  prove_sizes(proven);
  const auto take = [&](const Values& values, const Values& from) {
    for (size_t i = 0; i < values.size(); ++i) {
      if (values[i]) graph.set_type(values[i], from[i]->type());
    }
  };
  take(graph.inputs(), proven.inputs());
  const std::vector<Node*> nodes = graph.nodes();
  const std::vector<Node*> copies = proven.nodes();
  for (size_t i = 0; i < nodes.size(); ++i) take(nodes[i]->outputs(), copies[i]->outputs());
}

}  // namespace

size_t inline_nodes(Graph& graph,
                    const std::function<std::optional<Replacement>(const Node&)>& choose,
                    const Obstacle& on_obstacle) {
  NodeInliner inliner(graph);
  size_t count = 0;
  std::vector<Node*> pending = graph.nodes();
  std::ranges::reverse(pending);
  while (!pending.empty()) {
    Node& node = *pending.back();
    pending.pop_back();
    if (count > 0) inliner.refiner().refine(graph, node);
    if (node.def() || node.is_kept()) continue;
    try {
      const std::optional<Replacement> replacement = choose(node);
      if (!replacement) continue;
      std::ranges::reverse_copy(inliner.replace(node, *replacement), std::back_inserter(pending));
      ++count;
    } catch (const DeviceFailure&) {
      throw;
    } catch (const Error& error) {
      if (on_obstacle) on_obstacle(node, error.what());
    }
  }
  if (count == 0) return 0;
  remove_dead_code(graph);
  add_proven_sizes(graph);
  return count;
}

std::optional<Replacement> replacement_of(const Node& node, const LocalFunctions& functions) {
  if (!functions.has(node)) return std::nullopt;
  Values arguments = node.inputs();
  std::erase(arguments, nullptr);
  return Replacement{functions.body_of(node), std::move(arguments), label_of(node) + "/"};
}

}  // namespace solder
