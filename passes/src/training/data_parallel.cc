// g -> AllReduce(weight, g), for the loss and each gradient, several at a time.
#include "training/data_parallel.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "precision/loss_scaling.h"
#include "solder/ir/gradient.h"
#include "solder/ir/op_attributes.h"
#include "solder/ir/scaling.h"
#include "solder/passes/training.h"
#include "training/state.h"

namespace solder {
namespace {

/// A gradient, and the uses that are to see all processes' instead.
struct Gradient {
  Value* value;
  std::vector<Use> uses;
  size_t bytes = 0;
};

Use output_named(const Graph& graph, const std::string& name) {
  const auto index = graph.output_index(name);
  if (!index) fail("the graph has no output '{}'", name);
  return {nullptr, *index};
}

/// Finds where the backward pass ends and an optimizer's own arithmetic, such as clipping, begins.
class BackwardPass {
 public:
  explicit BackwardPass(const Graph& graph) {
    const auto is_within = [&](const Value* x) { return x && nodes_.contains(x->producer()); };
    for (const Node* node : graph.nodes()) {
      const bool passes_on = node->is("Sum") || node->is("Cast");
      if (is_grad(*node) || node->is("Expand") ||
          (passes_on && std::ranges::any_of(node->inputs(), is_within)))
        nodes_.insert(node);
    }
  }

  /// Adds those that go into `x`, which is an operand of `update` or a part of one.
  void find_gradients(const Node& update, Value* x, std::vector<Gradient>& found) {
    const Type& weight = update.input(0)->type();
    const Node* node = x ? x->producer() : nullptr;
    if (!x || x->stored() || (x->type().shape && x->type().rank() < weight.rank()) ||
        !seen_.insert(x).second)
      return;
    if (nodes_.contains(node)) {
      found.push_back({x, {}, byte_size(DType::float32, weight.sizes())});
      std::ranges::copy_if(x->uses(), std::back_inserter(found.back().uses),
                           [&](const Use& use) { return !nodes_.contains(use.node); });
    } else if (node && node->def() && node->def()->kind == OpKind::map) {
      for (Value* input : node->inputs()) find_gradients(update, input, found);
    } else if (!node ||
               !(passes::is_update(*node) || (node->is("ReduceSum") && weight.rank() == 0))) {
      fail("{} takes no plain gradient; apply this pass before the optimizer is added", update);
    }
  }

 private:
  std::unordered_set<const Node*> nodes_;
  std::unordered_set<const Value*> seen_;
};

/// In the order in which they are ready.
std::vector<Gradient> gradients_in(const Graph& graph) {
  std::vector<Gradient> all;
  for (const StateRow& row : state_rows(graph)) {
    if (row.gradient && row.input->stored()) {
      all.push_back({graph.outputs()[*row.gradient].value,
                     {Use{nullptr, *row.gradient}},
                     row.input->stored()->byte_size()});
    }
  }
  BackwardPass backward(graph);
  std::unordered_map<const Node*, size_t> places{{nullptr, 0}};
  for (Node* node : graph.nodes()) {
    places.emplace(node, places.size());
    if (node->is("AllReduce")) fail("the graph is data-parallel already");
    if (passes::is_update(*node)) backward.find_gradients(*node, node->input(1), all);
  }
  if (all.empty()) fail("the graph has no gradients; differentiate it first");
  std::ranges::stable_sort(all, {},
                           [&](const Gradient& g) { return places.at(g.value->producer()); });
  return all;
}

/// The weight of all processes, and then each tensor in its own type.
Exprs all_reduce(Expr weight, const Exprs& tensors, const char* reduction) {
  Exprs bucket = {weight};
  for (const Expr& x : tensors) bucket.push_back(cast(x, DType::float32));
  Exprs reduced = emit("AllReduce", bucket, {{"reduction", reduction}}, Slots(bucket.size(), true));
  for (size_t i = 0; i < tensors.size(); ++i)
    reduced[i + 1] = cast(reduced[i + 1], tensors[i]->dtype());
  return reduced;
}

void make_data_parallel(Graph& graph, const std::string& requested, size_t bucket_bytes,
                        PassReport& report) {
  std::vector<Gradient> pending = gradients_in(graph);
  if (find_state(graph, StateRole::ends_step))
    fail("its gradients add up over batches; apply this pass before the optimizer is added");
  const std::string loss = find_loss(graph, requested);
  pending.insert(pending.begin(), {graph.find(loss), {output_named(graph, loss)}});

  Builder builder(graph);
  const Expr own_weight = builder(add_loss_divisor(graph, loss));
  const Expr share =
      passes::new_state(builder, StateRole::share, Tensor::scalar(DType::float32, 1));
  const Expr weight = own_weight ? own_weight * share : share;
  const auto redirect = [&](Use use, Expr value) {
    if (!graph.redirect(use, value.value())) fail("a gradient depends on an optimizer's update");
  };
  for (std::span rest(pending); !rest.empty(); ++report.rewrites) {
    Exprs bucket;
    for (size_t bytes = 0; bucket.size() < rest.size() && bytes < bucket_bytes;) {
      bytes += rest[bucket.size()].bytes;
      bucket.push_back(builder(rest[bucket.size()].value));
    }
    const Exprs reduced = all_reduce(weight, bucket, own_weight ? "mean" : "sum");
    if (own_weight && report.rewrites == 0)
      redirect(output_named(graph, loss + ".divisor"), reduced[0]);
    for (size_t i = 0; i < bucket.size(); ++i) {
      for (const Use& use : rest[i].uses) redirect(use, reduced[i + 1]);
    }
    rest = rest.subspan(bucket.size());
  }
  passes::watch_whole_gradients(graph);
  passes::share_fp8_scales(graph);
}

}  // namespace

Pass data_parallel(const std::string& loss, int64_t bucket_bytes) {
  if (bucket_bytes < 1) fail("a bucket of {} bytes holds nothing", bucket_bytes);
  return {.name = "data_parallel",
          .summary = "Average the loss and the gradients over all processes",
          .run = [=](Graph& graph,
                     PassReport& report) { make_data_parallel(graph, loss, bucket_bytes, report); },
          .enters_bodies = false};
}

namespace passes {

std::optional<Reductions> Reductions::undo(Exprs& gradients) {
  Values reduced = values_of(gradients);
  for (Value*& x : reduced) {
    while (x->producer() && x->producer()->is("Cast")) x = x->producer()->input(0);
    if (!x->producer() || !x->producer()->is("AllReduce")) return std::nullopt;
  }
  Builder& builder = gradients[0].builder();
  Reductions found;
  std::unordered_map<const Node*, size_t> buckets;
  for (size_t i = 0; i < gradients.size(); ++i) {
    const Node& node = *reduced[i]->producer();
    found.weight = builder(node.input(0));
    found.is_mean = node.attributes().as<attr::AllReduce>().reduction == "mean";
    const size_t bucket = buckets.try_emplace(&node, buckets.size()).first->second;
    found.buckets_.resize(buckets.size());
    found.buckets_[bucket].push_back(i);
    gradients[i] = cast(builder(node.input(reduced[i]->slot())), gradients[i]->dtype());
  }
  return found;
}

void Reductions::redo(Exprs& gradients, Expr new_weight) const {
  for (const std::vector<size_t>& places : buckets_) {
    Exprs bucket;
    for (const size_t i : places) bucket.push_back(gradients[i]);
    const Exprs reduced = all_reduce(new_weight, bucket, is_mean ? "mean" : "sum");
    for (size_t k = 0; k < places.size(); ++k) gradients[places[k]] = reduced[k + 1];
  }
}

// The largest history goes with the least scale, so that one's sign is turned.
void share_fp8_scales(Graph& graph) {
  Builder builder(graph);
  const Expr share = builder(find_state(graph, StateRole::share));
  Exprs states, nexts, signs, bucket;
  for (const StateRow& row : share ? state_rows(graph) : std::vector<StateRow>()) {
    if (!row.next || (row.role != StateRole::fp8_input && row.role != StateRole::fp8_gradient))
      continue;
    const Expr next = builder(graph.outputs()[*row.next].value);
    if (next->producer() && next->producer()->is("Where")) continue;  // It is shared already.
    std::vector<double> sign(row.input->stored()->size(), 1);
    sign[Scaling::kScale] = -1;
    states.push_back(builder(row.input));
    nexts.push_back(next);
    signs.push_back(next.literal(Tensor::of(DType::float32, {std::ssize(sign)}, sign)));
    const Expr amax = slice(next, 0, Scaling::kHistory, Scaling::kHistory + 1);
    bucket.push_back(where(emit("Greater", {amax, amax.scalar(0)}), next * signs.back(),
                           next.scalar(-HUGE_VAL)));
  }
  if (bucket.empty()) return;
  const Exprs largest = all_reduce(share, bucket, "max");
  for (size_t i = 0; i < states.size(); ++i) {
    const Expr is_known = emit("Greater", {largest[i + 1], share.scalar(-HUGE_VAL)});
    graph.rename(nexts[i].value(), "");
    add_next(states[i], where(is_known, largest[i + 1] * signs[i], states[i]));
  }
}

}  // namespace passes
}  // namespace solder
