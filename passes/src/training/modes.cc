// Ops that act in one way while a model trains, and in another after.
#include "solder/ir/io.h"
#include "solder/ir/op.h"
#include "solder/ir/op_attributes.h"
#include "solder/ir/random_ops.h"
#include "solder/ir/state.h"
#include "solder/passes/training.h"

namespace solder {
namespace {

bool uses_batch_statistics(const Node& node) {
  return node.is("BatchNormalization") && node.attributes().as<attr::BatchNorm>().training_mode;
}

/// Empty if it is that already.
std::optional<NodeSpec> in_evaluation_mode(const Node& node) {
  NodeSpec spec = node.spec();
  if (uses_batch_statistics(node)) {
    spec.attributes.set("training_mode", 0);
    spec.outputs = {true};
    spec.carried.clear();  // An exporter's record would put it in training mode again.
    return spec;
  }
  if (!draws_a_mask(node)) return std::nullopt;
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

/// ONNX's running variance takes the batch's own, and PyTorch's that times n / (n - 1).
Expr unbiased(const Node& norm, Expr next) {
  Builder& builder = next.builder();
  const Expr kept = norm.attributes().as<attr::BatchNorm>().momentum * builder(norm.input(4));
  const Expr n =
      cast(emit("Size", {builder(norm.input(0))}) / emit("Size", {kept}), DType::float32);
  const Expr gain = 1 / emit("Max", {n - 1, n.scalar(1)});
  return next + (next - kept) * cast(gain, next->dtype());
}

/// A norm's later calls read statistics that were made unbiased from the running ones.
Value* running_statistic(const Graph& graph, Value* read) {
  Value* source = read;
  while (source->producer() && source->producer()->is("Add")) source = source->producer()->input(0);
  const auto entry = graph.header().state.find(source->name());
  const bool is_statistic = !source->producer() && entry != graph.header().state.end() &&
                            entry->second.role == StateRole::statistic;
  return is_statistic ? source : read;
}

void put_in_evaluation_mode(Graph& graph, bool with_batch_norms) {
  for (Node* node : graph.nodes()) {
    if (!with_batch_norms && uses_batch_statistics(*node)) continue;
    std::optional<NodeSpec> spec = in_evaluation_mode(*node);
    if (!spec) continue;
    if (uses_batch_statistics(*node)) spec->inputs[4] = running_statistic(graph, spec->inputs[4]);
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

}  // namespace

void turn_off_dropout(Graph& graph) { put_in_evaluation_mode(graph, false); }
void set_evaluation_mode(Graph& graph) { put_in_evaluation_mode(graph, true); }

size_t track_batch_statistics(Graph& graph, bool as_exported) {
  const bool is_unbiased = !as_exported && producer_of(graph) == "pytorch";
  const StateTable before = graph.header().state;
  Builder builder(graph);
  size_t count = 0;
  for (Node* node : graph.nodes()) {
    if (!uses_batch_statistics(*node)) continue;
    ++count;
    for (const size_t slot : {1, 2}) {
      Value* running = node->input(slot + 2);
      if (!running->stored() || running->origin() == Origin::literal ||
          before.contains(running->name()))
        continue;
      // A norm that is called again goes on from where the last call left them.
      Value* last = next_of(graph, *running);
      if (last && !graph.redirect({node, slot + 2}, last)) continue;
      declare_state(graph, running, StateRole::statistic);
      const Expr next = builder(graph.require_output(node, slot));
      set_next(graph, *running, (slot == 2 && is_unbiased ? unbiased(*node, next) : next).value());
    }
  }
  return count;
}

}  // namespace solder
