// A grad op is linear in its dy. So scale each dy that no grad op computes, and unscale whatever
// leaves the grad ops and the sums between them.
#include "precision/loss_scaling.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <unordered_set>

#include "solder/ir/gradient.h"
#include "solder/passes/training.h"
#include "training/state.h"

namespace solder::passes {
namespace {

// It starts low enough that most models skip no early step, and so it must grow soon.
constexpr double kFirstScale = 1024;
constexpr double kStepsToDouble = 200;
constexpr double kLeastScale = 0x1p-14;
constexpr double kMostScale = 0x1p24;

void redirect(Graph& graph, Use use, Expr value) {
  if (!graph.redirect(use, value.value())) fail("a gradient depends on an optimizer's update");
}

/// Whether the use takes a gradient and gives gradients that are proportional to it.
bool is_linear(Use use) {
  if (!use.node) return false;
  if (is_grad(*use.node)) return use.index < GradLayout::of(*use.node).y();
  return use.node->is("Sum");
}

/// Returns the values that have the scale in them.
Values scale_gradients(Graph& graph, const std::vector<Node*>& nodes, Expr scale) {
  Values scaled;
  std::unordered_set<const Value*> known;
  for (Node* node : nodes) {
    const auto is_scaled = [&](const Value* x) { return known.contains(x); };
    if (!is_grad(*node) && !(node->is("Sum") && std::ranges::any_of(node->inputs(), is_scaled)))
      continue;
    for (size_t i = 0; i < node->inputs().size(); ++i) {
      if (Value* x = node->input(i); x && is_linear({node, i}) && !is_scaled(x))
        redirect(graph, {node, i}, scale.builder()(x) * cast(scale, x->dtype()));
    }
    for (Value* y : node->outputs()) {
      if (!y || (is_grad(*node) &&
                 std::ranges::count(node->def()->forward->backward_states, y->slot()) > 0))
        continue;
      known.insert(scaled.emplace_back(y));
    }
  }
  return scaled;
}

/// Gives the scale and its counts their next values. Any overflow shows in the sum of `gradients`.
void adapt(Builder& builder, const Exprs& gradients) {
  Graph& graph = builder.graph();
  const auto state = [&](StateRole role) { return builder(find_state(graph, role)); };
  const Expr scale = state(StateRole::loss_scale);
  const Expr good = state(StateRole::good_steps);
  const Expr skipped = state(StateRole::skipped_steps);
  const Expr ends = state(StateRole::ends_step);
  const auto set = [&](Expr x, Expr next) {
    if (ends) next = where(ends, next, x);
    if (Value* old = next_of(graph, *x.value())) return graph.replace_all_uses(old, next.value());
    add_next(x, next);
  };
  Exprs totals = {scale.scalar(0)};
  for (const Expr& g : gradients)
    totals.push_back(emit("ReduceSum", {cast(g, DType::float32)}, {{"keepdims", 0}}));
  const Expr is_finite = emit("Less", {emit("Abs", {emit("Sum", totals)}), scale.scalar(HUGE_VAL)});
  const Expr run = where(is_finite, good + 1, good.scalar(0));
  const Expr grows = emit("GreaterOrEqual", {run, run.scalar(kStepsToDouble)});
  const Expr next = where(grows, scale * 2, where(is_finite, scale, scale / 2));
  set(scale, emit("Clip", {next, scale.scalar(kLeastScale), scale.scalar(kMostScale)}));
  set(good, where(grows, run.scalar(0), run));
  set(skipped, where(is_finite, skipped, skipped + 1));
}

}  // namespace

void scale_loss(Graph& graph) {
  const std::vector<Node*> nodes = graph.nodes();
  const bool has_grad_ops =
      std::ranges::any_of(nodes, [](const Node* node) { return is_grad(*node); });
  if (find_state(graph, StateRole::loss_scale) || (!has_grad_ops && !is_training_graph(graph)))
    return;
  if (!has_grad_ops)
    fail(
        "this training graph has no grad ops, so its gradients cannot be scaled for float16; "
        "convert it before it is written for a target, or use bfloat16");
  Builder builder(graph);
  const Expr scale =
      new_state(builder, StateRole::loss_scale, Tensor::scalar(DType::float32, kFirstScale));
  for (const StateRole count : {StateRole::good_steps, StateRole::skipped_steps})
    new_state(builder, count, Tensor(DType::int64, {}));
  const Expr inverse = 1 / scale;
  Exprs unscaled;
  for (Value* gradient : scale_gradients(graph, nodes, scale)) {
    std::vector<Use> exits;
    std::ranges::remove_copy_if(gradient->uses(), std::back_inserter(exits), is_linear);
    if (exits.empty()) continue;
    const Expr plain = builder(gradient) * cast(inverse, gradient->dtype());
    for (const Use& use : exits) redirect(graph, use, plain);
    unscaled.push_back(plain);
  }
  adapt(builder, unscaled);
  watch_whole_gradients(graph);
  skip_overflowing_steps(graph);
}

void watch_whole_gradients(Graph& graph) {
  if (!find_state(graph, StateRole::loss_scale) ||
      (!find_state(graph, StateRole::ends_step) && !find_state(graph, StateRole::share)))
    return;
  Builder builder(graph);
  Exprs gradients;
  for (const StateRow& row : state_rows(graph)) {
    if (row.gradient) gradients.push_back(builder(graph.outputs()[*row.gradient].value));
  }
  for (const Node* node : graph.nodes()) {
    // With momentum, one update takes the result of another.
    const Node* source = is_update(*node) ? node->input(1)->producer() : nullptr;
    if (source && !is_update(*source)) gradients.push_back(builder(node->input(1)));
  }
  adapt(builder, gradients);
  remove_dead_code(graph);
}

void skip_overflowing_steps(Graph& graph) {
  Builder builder(graph);
  const Expr skipped = builder(find_state(graph, StateRole::skipped_steps));
  if (!skipped) return;
  const Expr applies = emit("Equal", {skipped, builder(next_of(graph, *skipped.value()))});
  std::unordered_map<const Value*, Expr> guards = {{nullptr, applies}};  // By an update's old one.
  for (Node* node : graph.nodes()) {
    if (!is_update(*node)) continue;
    NodeSpec spec = node->spec();
    spec.inputs.resize(node->def()->inputs.size());
    Value*& guard = spec.inputs.back();
    Expr& both = guards[guard];
    if (!both) both = emit("And", {builder(guard), applies});
    guard = both.value();
    const Node* guarded = graph.add_node(std::move(spec));
    for (Value* y : node->outputs()) {
      if (y) graph.replace_all_uses(y, guarded->output(y->slot()));
    }
    graph.erase(node);
  }
  for (const StateRow& row : state_rows(graph)) {
    if (row.role != StateRole::step_count || !row.next) continue;
    const Expr next = builder(graph.outputs()[*row.next].value);
    redirect(graph, {nullptr, *row.next}, where(applies, next, builder(row.input)));
  }
  remove_dead_code(graph);
}

}  // namespace solder::passes
