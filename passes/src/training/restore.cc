// Giving an exported graph back what its module had.
#include <algorithm>
#include <unordered_map>

#include "solder/ir/builder.h"
#include "solder/ir/io.h"
#include "solder/ir/op_attributes.h"
#include "training/findings.h"
#include "training/loss.h"
#include "training/weights.h"

namespace solder {
namespace passes {
namespace {

/// A node with `spec` takes the place and the results of `node`.
void replace_node(Graph& graph, Node* node, NodeSpec spec) {
  Node* heir = graph.add_node(std::move(spec));
  graph.place_at(heir, *node);
  for (Value* old : node->outputs()) {
    if (!old) continue;
    Value* result = heir->output(old->slot());
    graph.rename(result, std::string(old->name()));
    graph.set_carried(result, old->carried());
    graph.replace_all_uses(old, result);
  }
  graph.erase(node);
}

int64_t outputs_of_layer(const Node& node) {
  const Type& weight = node.input(1)->type();
  const Attributes& a = node.attributes();
  if (node.is("Gemm")) return weight.dim(a.as<attr::Gemm>().trans_b ? 0 : 1).value();
  return node.is("Conv") ? weight.dim(0).value()
                         : weight.dim(1).value() * a.as<attr::Convolution>().group;
}

class Restoration {
 public:
  explicit Restoration(Graph& graph) : graph_(graph) {
    for (Value* source : graph.sources()) named_[source->name()] = source;
  }

  void restore_weights(const Findings& findings) {
    for (const auto& merged : findings.splits) split(merged);
    for (const auto& bias : findings.biases) add_bias(bias);
  }

  void split(const Findings::Split& split) {
    const auto& [node, slot] = split.use;
    const Tensor& tensor = *node->input(slot)->stored();
    Value* copy = split.name.empty() ? graph_.add_literal(tensor) : weight(split.name, tensor);
    if (!split.sources.empty()) set_folded_from(graph_, copy, split.sources);
    if (node->is("Identity") && node->output()->name() == split.name) {
      graph_.replace_all_uses(node->output(), copy);
      graph_.erase(node);
    } else {
      point(graph_, split.use, copy);
    }
  }

  void add_bias(const Findings::DroppedBias& bias) {
    NodeSpec spec = bias.node->spec();
    const Tensor zeros(spec.inputs[1]->dtype(), {outputs_of_layer(*bias.node)});
    spec.inputs.push_back(weight(bias.name, zeros));
    replace_node(graph_, bias.node, std::move(spec));
  }

  void make_training(Node* norm) {
    NodeSpec spec = norm->spec();
    spec.attributes.set("training_mode", 1);
    spec.outputs = {true, true, true};
    for (const size_t slot : {3, 4}) spec.inputs[slot] = behind_copies(spec.inputs[slot]);
    replace_node(graph_, norm, std::move(spec));
  }

  void add_dropout(const Findings::LostDropout& lost) {
    Node* reader = lost.reader.node;
    NodeSpec spec = reader->is("Dropout") ? reader->spec() : NodeSpec{"Dropout"};
    spec.inputs = {reader->input(0), graph_.add_literal(Tensor::scalar(DType::float32, lost.ratio)),
                   graph_.add_literal(Tensor::scalar(DType::boolean, 1))};
    if (reader->is("Dropout")) return replace_node(graph_, reader, std::move(spec));
    Node* dropout = graph_.add_node(std::move(spec));
    graph_.place_at(dropout, *reader);
    point(graph_, lost.reader, dropout->output());
  }

  /// Blends the loss with its mean for all classes as labels.
  void smooth(const Findings::Smoothing& smoothing) {
    Node* plain = smoothing.cross_entropy;
    Builder builder(graph_);
    const Expr scores = builder(plain->input(0));
    const Expr classes = builder(plain->input(2));
    Expr surprise = -emit("LogSoftmax", {scores}, {{"axis", 1}});
    Ints along(scores.rank() - 1, 1);
    along[0] = -1;
    if (classes) surprise = surprise * reshape(classes, along);
    Expr spread = emit("ReduceMean", {surprise, scores.ints({1})}, {{"keepdims", 0}});
    spread = where(counted_labels(builder, *plain), spread, spread.scalar(0));
    const std::string& reduction = plain->attributes().as<attr::CrossEntropy>().reduction;
    if (reduction != "none") spread = float_total(spread);
    if (reduction == "mean") spread = spread / weight_of_labels(builder, *plain);

    NodeSpec spec = plain->spec();
    spec.carried.clear();  // With its record, it would be smoothed again.
    const Expr blend = (1 - smoothing.amount) * builder.add(std::move(spec))[0] +
                       smoothing.amount * cast(spread, scores->dtype());
    graph_.rename(blend.value(), std::string(plain->output()->name()));
    graph_.replace_all_uses(plain->output(), blend.value());
    graph_.erase(plain);
  }

 private:
  /// Readers of one tensor of the module share its copy.
  Value* weight(const std::string& name, const Tensor& tensor) {
    Value*& value = named_[name];
    if (!value) value = graph_.add_initializer(name, tensor);
    if (!value->stored() || !(*value->stored() == tensor))
      fail("the exporter merged '{}' with others in two forms; {}", name, kDynamoAdvice);
    return value;
  }

  Graph& graph_;
  std::unordered_map<std::string, Value*> named_;
};

}  // namespace

void point(Graph& graph, Use use, Value* value) {
  if (!graph.redirect(use, value)) fail("{} cannot read {}", *use.node, *value);
}

}  // namespace passes

void restore_weights(Graph& graph) {
  passes::Restoration(graph).restore_weights(passes::examine_export(graph, false));
}

void restore_export(Graph& graph) {
  const passes::Findings findings = passes::examine_export(graph, false);
  passes::Restoration restoration(graph);
  restoration.restore_weights(findings);
  for (Node* norm : findings.training_norms) restoration.make_training(norm);
  for (const auto& dropout : findings.dropouts) restoration.add_dropout(dropout);
  for (const auto& smoothing : findings.smoothings) restoration.smooth(smoothing);
}

}  // namespace solder
