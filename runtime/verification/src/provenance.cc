// Planning a model as it will run: optimized, but told of in the names of its own nodes.
#include <algorithm>
#include <ranges>
#include <unordered_map>
#include <unordered_set>

#include "pipeline.h"
#include "solder/ir/op.h"
#include "solder/ir/state.h"
#include "solder/passes/training.h"

namespace solder {
namespace {

/// For each node of a graph that is being rewritten, the first nodes that it stands for.
class Provenance {
 public:
  /// It names the graph's nodes, since a pass that builds a node anew keeps only its name.
  explicit Provenance(Graph& graph) : graph_(graph) {
    for (Node* node : graph.nodes()) {
      graph.rename(node, labels_.emplace_back(label_of(*node)));
      sources_[node->name()].push_back(labels_.size() - 1);
    }
  }

  /// Where a block and its gradient are fused at once, each stands for its own half.
  void follow(const Change& change) {
    Sources halves[2];
    for (const Node* old : change.removed) {
      if (const auto found = sources_.find(old->name()); found != sources_.end())
        std::ranges::copy(found->second, std::back_inserter(halves[is_gradient(old)]));
    }
    const auto gradients = std::ranges::count_if(change.added, is_gradient);
    const bool has_both =
        gradients > 0 && gradients < std::ssize(change.added) && !halves[1].empty();
    if (!has_both) std::ranges::move(halves[1], std::back_inserter(halves[0]));
    for (Sources& half : halves) {
      std::ranges::sort(half);
      half.erase(std::ranges::unique(half).begin(), half.end());
    }
    for (Node* heir : change.added) own_sources(*heir) = halves[has_both && is_gradient(heir)];
  }

  /// A node that replaced none, such as a cast, is counted with a neighbour.
  void settle() {
    const auto share = [&](Node& node, const Node* neighbour) {
      if (neighbour && node.name().empty()) graph_.rename(&node, neighbour->name());
    };
    const std::vector<Node*> nodes = graph_.nodes();
    for (Node* node : std::views::reverse(nodes)) {
      for (const Value* y : node->outputs()) {
        if (y && !y->uses().empty()) share(*node, y->uses().front().node);
      }
    }
    for (Node* node : nodes) {
      for (const Value* x : node->inputs()) share(*node, x ? x->producer() : nullptr);
    }
  }

  std::vector<std::string> sources_of(const std::string& label) const {
    const auto found = sources_.find(label);
    if (found == sources_.end()) return {};
    std::vector<std::string> labels;
    for (const size_t index : found->second) labels.push_back(labels_[index]);
    return labels;
  }

 private:
  using Sources = std::vector<size_t>;

  static bool is_gradient(const Node* node) { return node->def() && node->def()->forward; }

  Sources& own_sources(Node& heir) {
    if (heir.name().empty()) graph_.rename(&heir, str("{} {}", heir.op(), sources_.size()));
    return sources_[heir.name()];
  }

  Graph& graph_;
  std::vector<std::string> labels_;
  std::unordered_map<std::string, Sources> sources_;
};

}  // namespace

StepPlan optimize_and_plan(Graph& graph, const OptimizeOptions& options, Device& device,
                           const PlanOptions& plan) {
  if (plan.ranks > 1 && !find_state(graph, StateRole::share)) {
    if (!is_training_graph(graph)) fail("several ranks need a training graph; give --optimizer");
    PassManager({data_parallel()}).apply(graph);
  }
  Provenance provenance(graph);
  {
    Pipeline pipeline(graph, options, [&](const Pipeline::Step& step) {
      if (step.change && !step.change->body) provenance.follow(*step.change);
    });
    pipeline.fuse();
    if (!options.conversions.empty()) pipeline.convert();
  }
  provenance.settle();
  StepPlan result = plan_step(graph, device, plan);
  for (PlannedLaunch& launch : result.launches) {
    std::unordered_set<std::string> known;
    for (const std::string& node : std::exchange(launch.nodes, {})) {
      std::ranges::copy_if(provenance.sources_of(node), std::back_inserter(launch.nodes),
                           [&](const std::string& label) { return known.insert(label).second; });
    }
  }
  return result;
}

}  // namespace solder
