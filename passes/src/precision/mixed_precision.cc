// op(x) -> Cast(op(Cast(x))) where the policy says so, with no casts between two such nodes.
#include <algorithm>

#include "precision/loss_scaling.h"
#include "precision/policy.h"
#include "solder/ir/gradient.h"
#include "solder/passes/precision.h"

namespace solder {
namespace {

using passes::Policy;

// From here on, each op that a converted node or its function may use takes bfloat16.
constexpr int kBfloat16Opset = 22;

class Narrowing {
 public:
  Narrowing(Graph& graph, DType half)
      : graph_(graph), builder_(graph), half_(half), policy_(graph, half) {}

  void run(PassReport& report) {
    for (Node* node : graph_.nodes()) {
      if (const auto found = forward_of_.find(node); found != forward_of_.end()) {
        follow(*node, *found->second);
      } else if (const Policy::Decision decision = policy_.decide(*node);
                 !decision.reason.empty()) {
        report.declined.push_back({"mixed_precision", to_string(*node), decision.reason});
      } else if (!decision.narrowed.empty()) {
        report.rewrites += convert(*node, decision.narrowed) ? 1 : 0;
      }
    }
    for (const Value* wide : widened_) {
      if (wide->uses().empty()) graph_.rename(narrow_.at(wide), wide->name());
    }
    remove_dead_code(graph_);
  }

 private:
  bool convert(Node& node, const Slots& narrowed) {
    const std::vector<Node*> twins = twins_of(node);
    if (passes::is_kept_with_twins(node) ||
        !std::ranges::all_of(twins, [&](const Node* twin) { return mirrors(*twin, node); }))
      return false;
    Values inputs = node.inputs();
    for (size_t i = 0; i < inputs.size(); ++i)
      inputs[i] = narrowed[i] ? narrow(inputs[i]) : inputs[i];
    const Node* converted = replace(node, inputs);
    for (const Node* twin : twins) forward_of_[twin] = converted;
    return true;
  }

  void follow(Node& twin, const Node& forward) {
    const GradLayout layout = GradLayout::of(twin);
    Values inputs = twin.inputs();
    for (size_t i = 0; i < layout.outputs; ++i) {
      if (inputs[i] && forward.output(i)->dtype() == half_) inputs[i] = narrow(inputs[i]);
      if (inputs[layout.y(i)]) inputs[layout.y(i)] = forward.output(i);
    }
    std::ranges::copy(forward.inputs(), &inputs[layout.x()]);
    replace(twin, inputs);
  }

  Value* narrow(Value* value) {
    Value*& result = narrow_[value];
    if (result) return result;
    const Tensor* constant = value->constant();
    if (!constant) return result = cast(builder_(value), half_).value();
    const Tensor tensor = constant->as(half_);
    return result = value->origin() == Origin::literal
                        ? graph_.add_literal(tensor)
                        : graph_.add_initializer(value->name(), tensor);
  }

  /// Readers get the results widened again, and each cast goes if none needs it.
  const Node* replace(Node& node, Values inputs) {
    NodeSpec spec = node.spec();
    spec.inputs = std::move(inputs);
    Node* converted = graph_.add_node(std::move(spec));
    graph_.place_at(converted, node);
    for (Value* old : node.outputs()) {
      if (!old) continue;
      Value* result = converted->output(old->slot());
      graph_.set_type(result, {result->dtype(), old->type().shape, old->type().contents});
      Value* wide = cast(builder_(result), old->dtype()).value();
      if (wide != result) {
        narrow_[wide] = result;
        widened_.push_back(wide);
        policy_.mark_narrow(wide);
      }
      graph_.rename(wide, old->name());
      graph_.replace_all_uses(old, wide);
    }
    graph_.erase(&node);
    return converted;
  }

  Graph& graph_;
  Builder builder_;
  DType half_;
  Policy policy_;
  std::unordered_map<const Value*, Value*> narrow_;
  Values widened_;  // Each has its result's name, and hands that back if nothing reads it.
  std::unordered_map<const Node*, const Node*> forward_of_;  // For grad nodes still to convert.
};

}  // namespace

Pass mixed_precision(DType half) {
  if (!is_half(half)) fail("mixed precision takes float16 or bfloat16, not {}", half);
  return {.name = "mixed_precision",
          .summary = str("Compute products in {}, and what is sensitive in float32", half),
          .run =
              [half](Graph& graph, PassReport& report) {
                if (half == DType::float16) passes::scale_loss(graph);
                Narrowing(graph, half).run(report);
                if (half == DType::bfloat16 && report.rewrites > 0)
                  graph.header().opset = std::max(graph.header().opset, kBfloat16Opset);
              },
          .enters_bodies = false};
}

}  // namespace solder
