// Ops that act in one way while a model trains, and in another after.
#include "solder/ir/op.h"
#include "solder/passes/training.h"

namespace solder {
namespace {

bool uses_batch_statistics(const Node& node) {
  return node.is("BatchNormalization") && node.attributes().flag("training_mode");
}

/// Empty if it is that already.
std::optional<NodeSpec> in_evaluation_mode(const Node& node) {
  NodeSpec spec = node.spec();
  if (uses_batch_statistics(node)) {
    spec.attributes.set("training_mode", 0);
    spec.outputs = {true};
    return spec;
  }
  if (!node.def() || stream_attributes(node).empty()) return std::nullopt;
  if (node.is("Dropout")) spec.inputs.resize(1);
  for (const std::string& seed : stream_attributes(node)) {
    spec.attributes.erase(seed);
    spec.attributes.erase("ratio" + seed.substr(std::string_view("seed").size()));
  }
  for (const Value* output : node.outputs()) {
    if (output) spec.outputs[output->slot()] = output->slot() == 0 || !output->uses().empty();
  }
  return spec;
}

}  // namespace

void set_evaluation_mode(Graph& graph) {
  for (Node* node : graph.nodes()) {
    std::optional<NodeSpec> spec = in_evaluation_mode(*node);
    if (!spec) continue;
    Node* idle = graph.add_node(std::move(*spec));
    graph.place_at(idle, *node);
    for (Value* old : node->outputs()) {
      if (!old) continue;
      Value* same = idle->output(old->slot());
      if (same) graph.rename(same, std::string(old->name()));
      // A batch norm's next statistics are now those that it was given.
      if (!old->uses().empty())
        graph.replace_all_uses(old, same ? same : node->input(old->slot() + 2));
    }
    graph.erase(node);
  }
  graph.release_unused();
}

size_t track_batch_statistics(Graph& graph) {
  size_t count = 0;
  for (Node* node : graph.nodes()) {
    if (!uses_batch_statistics(*node)) continue;
    ++count;
    for (const size_t slot : {1, 2}) {
      Value* running = node->input(slot + 2);
      const std::string next = running->name() + ".next";
      if (!running->stored() || running->origin() == Origin::literal ||
          graph.has_output(running->name() + ".grad"))
        continue;
      // A norm that is called again goes on from where the last call left them.
      if (Value* last = graph.has_output(next) ? graph.find(next) : nullptr) {
        if (last->producer() == node || !graph.redirect({node, slot + 2}, last)) continue;
        graph.remove_output(next);
      }
      graph.make_input(running);
      graph.add_output(next, graph.require_output(node, slot));
    }
  }
  return count;
}

}  // namespace solder
