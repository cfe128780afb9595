#include "pipeline.h"

#include <algorithm>

namespace solder {

Pipeline::Pipeline(Graph& graph, const OptimizeOptions& options,
                   std::function<void(const Step&)> on_step)
    : graph_(graph), options_(options), on_step_(std::move(on_step)) {}

Pipeline::~Pipeline() { graph_.watch({}); }

void Pipeline::retarget() {
  begin("target");
  solder::retarget(graph_, options_.target, options_.opset);
  if (options_.target != Target::solder) step(nullptr);
}

void Pipeline::run() {
  fuse();
  convert();
  retarget();
}

std::vector<PassReport> Pipeline::apply(const std::vector<Pass>& passes) {
  PassManager manager(passes);
  for (const std::string& name : options_.skipped) {
    const auto is_in = [&](const std::vector<Pass>& list) {
      return std::ranges::count(list, name, &Pass::name) > 0;
    };
    // One's own pass may be in no registry, and so be unknown to the other manager.
    if (is_in(passes) || !is_in(options_.passes) || std::ranges::count(pass_names(), name) > 0)
      manager.skip(name);
  }
  return manager.apply(graph_, {[this](const Pass& pass) { begin(pass.name); },
                                [this](const PassReport&) { step(nullptr); }});
}

// A pass may have put another graph in this one's place, so each is watched anew.
void Pipeline::begin(const std::string& pass) {
  pass_ = pass;
  graph_.watch([this](const Change& change) { step(&change); });
}

void Pipeline::step(const Change* change) const {
  if (on_step_) on_step_({pass_, change});
}

}  // namespace solder
