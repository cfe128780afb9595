// g -> AllReduce(weight, g), for the loss and each gradient, several at a time.
#include <algorithm>
#include <unordered_map>

#include "solder/ir/gradient.h"
#include "solder/passes/training.h"
#include "training/state.h"

namespace solder {
namespace {

/// A gradient, and the use that is to see all processes' instead.
struct Gradient {
  Value* value;
  Use use;
  size_t bytes = 0;
};

Use output_named(const Graph& graph, const std::string& name) {
  const auto index = graph.output_index(name);
  if (!index) fail("the graph has no output '{}'", name);
  return {nullptr, *index};
}

/// In the order in which they are ready.
std::vector<Gradient> gradients_in(const Graph& graph) {
  std::vector<Gradient> all;
  for (const StateRow& row : state_rows(graph)) {
    if (row.gradient && row.input->stored()) {
      all.push_back({graph.outputs()[*row.gradient].value, Use{nullptr, *row.gradient},
                     row.input->stored()->byte_size()});
    }
  }
  std::unordered_map<const Node*, size_t> places{{nullptr, 0}};
  for (Node* node : graph.nodes()) {
    places.emplace(node, places.size());
    if (node->is("AllReduce")) fail("the graph is data-parallel already");
    if (!node->is("SGD") && !node->is("AdamW")) continue;
    const Node* source = node->input(1)->producer();
    if (source && !is_grad(*source) && !source->is("Sum") && !source->is("Cast") &&
        !source->is("Expand"))
      fail("{} takes no plain gradient; apply this pass before the optimizer is added", *node);
    all.push_back(
        {node->input(1), {node, 1}, byte_size(DType::float32, node->input(0)->type().sizes())});
  }
  if (all.empty()) fail("the graph has no gradients; differentiate it first");
  std::ranges::stable_sort(all, {},
                           [&](const Gradient& g) { return places.at(g.value->producer()); });
  return all;
}

void all_reduce(Graph& graph, const std::string& requested, size_t bucket_bytes,
                PassReport& report) {
  for (const StateRow& row : state_rows(graph)) {
    if (is_fp8(row.role) || row.role == StateRole::loss_scale)
      fail("each process would scale float16 or FP8 in its own way; use bfloat16");
  }
  std::vector<Gradient> pending = gradients_in(graph);
  const std::string loss = find_loss(graph, requested);
  pending.insert(pending.begin(), {graph.find(loss), output_named(graph, loss)});

  Builder builder(graph);
  const Expr share =
      passes::new_state(builder, StateRole::share, Tensor::scalar(DType::float32, 1));
  const Expr own_weight = builder(add_loss_divisor(graph, loss));
  const Expr weight = own_weight ? own_weight * share : share;
  const auto redirect = [&](Use use, Expr value) {
    if (!graph.redirect(use, value.value())) fail("a gradient depends on an optimizer's update");
  };
  for (std::span rest(pending); !rest.empty(); ++report.rewrites) {
    Exprs bucket = {weight};
    for (size_t bytes = 0; bucket.size() <= rest.size() && bytes < bucket_bytes;) {
      const Gradient& next = rest[bucket.size() - 1];
      bytes += next.bytes;
      bucket.push_back(cast(builder(next.value), DType::float32));
    }
    const Exprs reduced = emit("AllReduce", bucket, {{"reduction", own_weight ? "mean" : "sum"}},
                               Slots(bucket.size(), true));
    if (own_weight && report.rewrites == 0)
      redirect(output_named(graph, loss + ".divisor"), reduced[0]);
    for (size_t i = 1; i < bucket.size(); ++i)
      redirect(rest[i - 1].use, cast(reduced[i], rest[i - 1].value->dtype()));
    rest = rest.subspan(bucket.size() - 1);
  }
}

}  // namespace

Pass data_parallel(const std::string& loss, int64_t bucket_bytes) {
  if (bucket_bytes < 1) fail("a bucket of {} bytes holds nothing", bucket_bytes);
  return {.name = "data_parallel",
          .summary = "Average the loss and the gradients over all processes",
          .run = [=](Graph& graph,
                     PassReport& report) { all_reduce(graph, loss, bucket_bytes, report); },
          .enters_bodies = false};
}

}  // namespace solder
