#include "cuts.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "solder/ir/op.h"

namespace solder {
namespace {

using NodeSet = std::unordered_set<const Node*>;

/// A sequence has no element type.
bool is_tensor(const Value& value) { return value.dtype() != DType::undefined; }

class Cutter {
 public:
  Cutter(const Graph& graph, const Node& waiting,
         const std::function<std::string(const Value&)>& new_name)
      : graph_(graph), order_(graph.nodes()), new_name_(new_name), later_{&waiting}, at_{&waiting} {
    for (const Node* node : order_) classify(*node);
  }

  std::optional<Cut> cut() && {
    for (const Graph::Output& output : graph_.outputs())
      outputs_of(output.value->producer()).push_back(output);
    // From the last, since each asks the earlier ones for more outputs.
    Graph after = piece(after_outputs_);
    Graph at = piece(at_outputs_);
    if (at.node_count() == graph_.node_count()) return std::nullopt;
    return Cut{piece(before_outputs_), std::move(at), std::move(after)};
  }

 private:
  using Outputs = std::vector<Graph::Output>;

  void classify(const Node& node) {
    bool is_fixed = is_pure(node);
    for (size_t slot = 0; slot < node.inputs().size(); ++slot) {
      const Value* x = node.input(slot);
      if (!x) continue;
      if (later_.contains(x->producer())) later_.insert(&node);
      if (at_.contains(x->producer()) && !is_tensor(*x)) at_.insert(&node);
      is_fixed = is_fixed && (x->constant() || fixed_.contains(x->producer()) ||
                              std::ranges::count(node.def()->type_inputs, slot) > 0);
    }
    if (is_fixed && !at_.contains(&node)) fixed_.insert(&node);
  }

  Outputs& outputs_of(const Node* node) {
    if (!later_.contains(node)) return before_outputs_;
    return at_.contains(node) ? at_outputs_ : after_outputs_;
  }

  /// Whether the piece with those outputs gets `value` from an earlier one.
  bool is_handed(const Value& value, const Outputs& own) {
    const Node* node = value.producer();
    if (!node) return value.origin() == Origin::input;
    const Outputs& home = outputs_of(node);
    return is_tensor(value) && !fixed_.contains(node) && &home != &own && &home != &after_outputs_;
  }

  const std::string& handed_name(Value* value) {
    if (!value->producer()) return value->name();
    const auto [entry, is_new] = names_.try_emplace(value);
    if (is_new) {
      entry->second = new_name_(*value);
      outputs_of(value->producer()).push_back({.name = entry->second, .value = value});
    }
    return entry->second;
  }

  NodeSet nodes_for(const Outputs& outputs) {
    NodeSet nodes;
    Values pending;
    for (const Graph::Output& output : outputs) pending.push_back(output.value);
    while (!pending.empty()) {
      const Value* value = pending.back();
      pending.pop_back();
      const Node* node = value ? value->producer() : nullptr;
      if (node && !is_handed(*value, outputs) && nodes.insert(node).second)
        pending.insert(pending.end(), node->inputs().begin(), node->inputs().end());
    }
    return nodes;
  }

  Graph piece(const Outputs& outputs) {
    Graph part(graph_.registry());
    part.header() = graph_.header();
    std::unordered_map<const Value*, Value*> copies{{nullptr, nullptr}};
    const auto copy_of = [&](Value* value) {
      const auto [entry, is_new] = copies.try_emplace(value);
      if (!is_new) return entry->second;
      if (value->constant()) return entry->second = part.add_literal(*value->constant());
      if (value->origin() == Origin::opaque)
        return entry->second = part.add_opaque(value->name(), value->type());
      return entry->second = part.add_input(handed_name(value), value->type().without_contents());
    };
    for (Value* input : &outputs == &before_outputs_ ? graph_.inputs() : Values()) {
      Value* copy = copy_of(input);
      if (input->stored()) part.store(copy, *input->stored());
    }
    const NodeSet nodes = nodes_for(outputs);
    for (const Node* node : order_) {
      if (!nodes.contains(node)) continue;
      NodeSpec spec = node->spec();
      for (Value*& input : spec.inputs) input = copy_of(input);
      const Node* copy = node->def() ? part.add_node(std::move(spec))
                                     : part.add_foreign_node(std::move(spec), node->foreign());
      for (const Value* output : node->outputs()) {
        if (!output) continue;
        Value* result = copies[output] = copy->output(output->slot());
        part.rename(result, output->name());
        part.set_type(result, output->type());
      }
    }
    for (const Graph::Output& output : outputs)
      part.add_output(
          {.name = output.name, .value = copy_of(output.value), .listed = output.listed});
    return part;
  }

  const Graph& graph_;
  std::vector<Node*> order_;
  const std::function<std::string(const Value&)>& new_name_;
  NodeSet later_;  // The node that waits, and all that depend on it.
  NodeSet at_;
  NodeSet fixed_;  // Constants and sizes decide their results.
  Outputs before_outputs_, at_outputs_, after_outputs_;
  std::unordered_map<const Value*, std::string> names_;
};

}  // namespace

std::optional<Cut> cut_around(const Graph& graph, const Node& node,
                              const std::function<std::string(const Value&)>& new_name) {
  return Cutter(graph, node, new_name).cut();
}

}  // namespace solder
