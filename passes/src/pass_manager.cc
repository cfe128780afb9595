#include <algorithm>
#include <chrono>
#include <set>

#include "solder/passes/pass.h"

namespace solder {
namespace {

PassReport run_pass(const Pass& pass, Graph& graph) {
  PassReport report{pass.name};
  const auto start = std::chrono::steady_clock::now();
  try {
    pass.run(graph, report);
    graph.verify();
  } catch (const Error& error) {
    fail("pass '{}': {}", pass.name, error.what());
  }
  report.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return report;
}

}  // namespace

PassManager& PassManager::skip(const std::string& name) {
  if (std::ranges::find(passes_, name, &Pass::name) == passes_.end()) new_pass(name);
  skipped_.push_back(name);
  return *this;
}

std::vector<PassReport> PassManager::apply(Graph& graph) const {
  graph.verify();
  std::vector<PassReport> reports;
  std::set<std::string> begun;
  const std::function<void(const Pass&)> run = [&](const Pass& pass) {
    begun.insert(pass.name);
    for (const std::string& need : pass.needs) {
      const auto listed = std::ranges::find(passes_, need, &Pass::name);
      if (!begun.contains(need)) run(listed != passes_.end() ? *listed : new_pass(need));
    }
    if (std::ranges::find(skipped_, pass.name) == skipped_.end())
      reports.push_back(run_pass(pass, graph));
  };
  for (const Pass& pass : passes_) run(pass);
  return reports;
}

}  // namespace solder
