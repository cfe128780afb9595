// Finding the nodes that a user wants left alone, wherever they are.
#include <algorithm>

#include "solder/ir/bodies.h"
#include "solder/ir/text.h"

namespace solder {
namespace {

class Keeper {
 public:
  Keeper(const Graph& model, const std::vector<std::string>& globs)
      : functions_(model), globs_(globs) {}

  void keep_in(Graph& graph) {
    keep_own_nodes(graph, "");
    inline_nodes(graph, [&](const Node& node) { return replacement_that_keeps(node, ""); });
    edit_bodies(graph, [&](Graph& body, const std::string&) { keep_in(body); });
  }

  void check_each_glob_fits() const {
    for (const std::string& glob : globs_) {
      if (!fitting_.contains(glob))
        fail("there is no node to keep whose name, or whose output's, is '{}'", glob);
    }
  }

 private:
  /// A node of a function goes by its name there, and by the one that it has once it is inlined.
  bool is_wanted(const Node& node, const std::string& prefix) {
    std::vector<std::string> names = {node.name()};
    for (const Value* output : node.outputs()) names.push_back(output ? output->name() : "");
    bool any = false;
    for (const std::string& glob : globs_) {
      const auto fits = [&](const std::string& name) {
        return !name.empty() &&
               (matches_glob(glob, name) || (!prefix.empty() && matches_glob(glob, prefix + name)));
      };
      if (std::ranges::none_of(names, fits)) continue;
      fitting_.insert(glob);
      any = true;
    }
    return any;
  }

  /// Returns whether any node within the graph is wanted, in its bodies and calls too.
  bool keep_own_nodes(Graph& graph, const std::string& prefix) {
    for (Node* node : graph.nodes()) {
      if (is_wanted(*node, prefix)) graph.keep(node);
    }
    bool any = false;
    for (const Node* node : all_nodes(graph)) any |= is_wanted(*node, prefix);
    return any;
  }

  std::optional<Replacement> replacement_that_keeps(const Node& call, const std::string& prefix) {
    std::optional<Replacement> replacement = replacement_of(call, functions_);
    if (!replacement) return std::nullopt;
    const std::string inner = prefix + replacement->prefix;
    const auto leads_to_one = [&](const Node* node) {
      return replacement_that_keeps(*node, inner).has_value();
    };
    if (keep_own_nodes(replacement->graph, inner) ||
        std::ranges::any_of(all_nodes(replacement->graph), leads_to_one))
      return replacement;
    return std::nullopt;
  }

  LocalFunctions functions_;
  const std::vector<std::string>& globs_;
  std::set<std::string> fitting_;
};

}  // namespace

void keep_nodes(Graph& graph, const std::vector<std::string>& globs) {
  if (globs.empty()) return;
  Keeper keeper(graph, globs);
  keeper.keep_in(graph);
  keeper.check_each_glob_fits();
}

}  // namespace solder
