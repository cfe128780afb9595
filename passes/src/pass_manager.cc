#include <algorithm>
#include <chrono>
#include <set>

#include "solder/ir/bodies.h"
#include "solder/passes/lowering.h"
#include "training/findings.h"

namespace solder {
namespace {

/// On `graph`, and then on the bodies within it.
void run_everywhere(const Pass& pass, Graph& graph, PassReport& report, bool is_repeat) {
  const size_t revision = graph.revision();
  pass.run(graph, report);
  const auto run_inside = [&](Graph& body, const std::string& place) {
    PassReport inner{pass.name};
    run_everywhere(pass, body, inner, is_repeat);
    report.rewrites += inner.rewrites;
    for (Declined& declined : inner.declined) {
      declined.node += " in " + place;
      report.declined.push_back(std::move(declined));
    }
  };
  if (pass.enters_bodies) {
    edit_bodies(graph, run_inside, [&](const Node& node, const std::string& reason) {
      report.declined.push_back({pass.name, to_string(node), reason});
    });
  }
  if (graph.revision() != revision && (!is_repeat || report.rewrites > 0)) graph.verify();
}

bool calls_local_functions(const Graph& graph) {
  const LocalFunctions functions(graph);
  return std::ranges::any_of(all_nodes(graph), [&](const Node* x) { return functions.has(*x); });
}

PassReport run_pass(const Pass& pass, Graph& graph, bool is_repeat = false) {
  PassReport report{pass.name};
  const auto start = std::chrono::steady_clock::now();
  try {
    run_everywhere(pass, graph, report, is_repeat);
  } catch (const Error& error) {
    fail("pass '{}': {}", pass.name, error.what());
  }
  report.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return report;
}

}  // namespace

PassManager& PassManager::skip(const std::string& name) {
  if (std::ranges::find(passes_, name, &Pass::name) == passes_.end() && !is_lowering_pass(name))
    new_pass(name);
  skipped_.push_back(name);
  return *this;
}

std::vector<PassReport> PassManager::apply(Graph& graph, const Hooks& hooks) const {
  graph.verify();
  const passes::RecordsAtRisk records(graph);
  std::vector<PassReport> reports;
  std::set<std::string> begun;
  const std::function<void(const Pass&)> run = [&](const Pass& pass) {
    begun.insert(pass.name);
    for (const std::string& need : pass.needs) {
      const auto listed = std::ranges::find(passes_, need, &Pass::name);
      if (!begun.contains(need)) run(listed != passes_.end() ? *listed : new_pass(need));
    }
    if (std::ranges::count(skipped_, pass.name) > 0) return;
    if (hooks.before) hooks.before(pass);
    reports.push_back(run_pass(pass, graph));
    if (hooks.after) hooks.after(reports.back());
  };
  // Only there does a rule see the types and the weights of each call.
  if (std::ranges::any_of(passes_, &Pass::enters_bodies) &&
      std::ranges::count(passes_, "inline_functions", &Pass::name) == 0 &&
      calls_local_functions(graph))
    run(new_pass("inline_functions"));
  for (const Pass& pass : passes_) {
    if (!pass.waits) run(pass);
  }

  // A late pass may open the way for an early one. What that does counts toward its last report.
  constexpr size_t kMostRounds = 8;
  size_t idle = 0;
  for (size_t i = 0; idle < passes_.size() && i < kMostRounds * passes_.size(); ++i, ++idle) {
    const Pass& pass = passes_[i % passes_.size()];
    if (!pass.repeats || std::ranges::count(skipped_, pass.name) > 0) continue;
    if (hooks.before) hooks.before(pass);
    const PassReport again = run_pass(pass, graph, true);
    PassReport& report =
        *std::ranges::find(reports.rbegin(), reports.rend(), pass.name, &PassReport::pass);
    report.seconds += again.seconds;
    if (again.rewrites == 0) continue;
    report.rewrites += again.rewrites;
    idle = 0;
    if (hooks.after) hooks.after(again);
  }
  for (const Pass& pass : passes_) {
    if (pass.waits) run(pass);
  }
  const auto has_rewritten = [](const PassReport& x) {
    return x.rewrites > 0 && x.pass != "dead_code";
  };
  if (std::ranges::any_of(reports, has_rewritten)) records.note_losses(graph);
  return reports;
}

}  // namespace solder
