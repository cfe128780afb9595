#include "pieces.h"

#include <set>

#include "noise.h"

namespace solder {
namespace {

bool jumps(const Node& node) {
  static const std::set<std::string_view> kFloatSteps = {"Ceil", "Floor", "Mod", "Round", "Sign"};
  if (!node.def() || node.is("Shape") || node.is("Size")) return false;
  return kFloatSteps.contains(node.op()) || std::ranges::any_of(node.outputs(), [](const Value* y) {
           return y && is_integral(y->dtype());
         });
}

std::vector<std::string> shared_cuts(const Graph& original, const Graph& changed) {
  std::set<std::string> names;
  for (const Node* node : original.nodes()) {
    if (!jumps(*node)) continue;
    for (const Value* x : node->inputs()) {
      if (!x || !x->producer() || !is_float(x->dtype()) || x->name().empty()) continue;
      const Value* twin = changed.find(x->name());
      if (twin && twin->producer() && twin->dtype() == x->dtype()) names.insert(x->name());
    }
  }
  return {names.begin(), names.end()};
}

std::string before_cut(const std::string& name) { return name + " (before its cut)"; }
std::string after_cut(const std::string& name) { return name + " (after its cut)"; }

Graph with_only(Graph graph, const std::vector<std::string>& cuts) {
  Values values;
  for (const std::string& name : cuts) values.push_back(graph.find(name));
  graph.keep_first_outputs(0);
  for (size_t i = 0; i < cuts.size(); ++i) graph.add_output(after_cut(cuts[i]), values[i]);
  remove_dead_code(graph);
  return graph;
}

Graph only_before(Graph graph, const std::vector<std::string>& cuts) {
  std::set<std::string> names;
  for (const std::string& name : cuts) names.insert(before_cut(name));
  graph.remove_outputs([&](const Graph::Output& output) { return !names.contains(output.name); });
  remove_dead_code(graph);
  return graph;
}

ModelFile cut_at(Graph graph, const std::vector<std::string>& cuts) {
  for (const std::string& name : cuts) {
    Value* value = graph.find(name);
    graph.rename(value, before_cut(name));
    graph.replace_all_uses(value,
                           graph.add_input(after_cut(name), value->type().without_contents()));
    graph.add_output(before_cut(name), value);
  }
  return ModelFile::from_graph(graph);
}

}  // namespace

std::unique_ptr<Pieces> Pieces::of(const Dispute& whole, const std::shared_ptr<Device>& device,
                                   const VerifyOptions& options) {
  const std::vector<std::string> cuts = shared_cuts(whole.original, whole.changed);
  std::unique_ptr<Pieces> pieces;
  if (!cuts.empty() && options.steps == 1)
    failure_of([&] { pieces = std::make_unique<Pieces>(whole, cuts, device, options); });
  return pieces;
}

Pieces::Pieces(const Dispute& whole, std::vector<std::string> cuts,
               const std::shared_ptr<Device>& device, const VerifyOptions& options)
    : cuts_(std::move(cuts)),
      seed_(options.seed),
      source_(own_runner(with_only(whole.original, cuts_), device, options.seed)),
      original_file_(cut_at(whole.original, cuts_)),
      changed_file_(cut_at(whole.changed, cuts_)),
      original_(original_file_.load(whole.original.registry())),
      changed_(changed_file_.load(whole.changed.registry())),
      arrivals_(own_runner(only_before(changed_, cuts_), device, seed_)),
      outside_original_(start_original(original_file_, original_)),
      dispute_{original_, changed_, outside_original_.get(), changed_file_},
      judges_(dispute_, device, options) {}

std::optional<Finding> Pieces::agreement_on(const Tensors& inputs) {
  Tensors all;
  if (judges_.defect() || failure_of([&] { all = source_->step(0, inputs); })) return std::nullopt;
  all.insert(inputs.begin(), inputs.end());
  Finding finding = judges_.hear(all);
  // A tolerance that goes by the largest element would pass a wrong sign in a small one.
  bool holds = false;
  failure_of([&] {
    holds = finding.agrees() &&
            is_within_rounding(only_before(original_, cuts_), all, arrivals_->step(0, all), seed_);
  });
  return holds ? std::optional(std::move(finding)) : std::nullopt;
}

}  // namespace solder
