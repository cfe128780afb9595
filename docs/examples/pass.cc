// A whole pass, with an option: it numbers the nodes' results.
#include "solder/passes/pass.h"

#include <algorithm>

using namespace solder;

static Pass number_values(const Attributes& options) {
  const auto run = [prefix = options.text("prefix")](Graph& graph, PassReport& report) {
    for (const Node* node : graph.nodes()) {
      Value* value = node->output();
      if (value && std::ranges::count(graph.outputs(), value, &Graph::Output::value) == 0)
        graph.rename(value, prefix + std::to_string(report.rewrites++));
    }
  };
  return {"number_values", "Name each inner value by a prefix and a number", {}, run};
}

void solder_register(Registry& registry) {
  registry.add(with_options({{"prefix", "v"}}, number_values));
}
