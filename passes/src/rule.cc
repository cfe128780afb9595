#include "solder/passes/rule.h"

#include <map>
#include <ranges>

namespace solder {
namespace {

class RuleSet {
 public:
  explicit RuleSet(std::vector<Rule> rules) {
    for (Rule& rule : rules) {
      const auto shared = std::make_shared<const Rule>(std::move(rule));
      for (const std::string& op : shared->pattern.root_ops()) by_root_[op].push_back(shared);
    }
  }

  void operator()(Graph& graph, PassReport& report) const {
    const size_t most_rewrites = 16 * graph.node_count() + 100;
    for (bool changed = true; changed;) {
      changed = false;
      report.declined.clear();
      for (const std::vector<Node*> nodes = graph.nodes();
           Node* node : std::views::reverse(nodes)) {
        const Rule* fired = node->erased() ? nullptr : rewrite_at(graph, *node, report);
        if (!fired) continue;
        changed = true;
        if (++report.rewrites > most_rewrites) {
          fail("rule '{}' does not settle: it still fires after {} rewrites", fired->name,
               most_rewrites);
        }
      }
      if (changed) {
        remove_dead_code(graph);
        infer_types(graph);
      }
    }
    graph.release_unused();
  }

 private:
  const Rule* rewrite_at(Graph& graph, Node& root, PassReport& report) const {
    const auto rules = by_root_.find(root.op());
    if (rules == by_root_.end()) return nullptr;
    for (const auto& rule : rules->second) {
      std::string first_reason;
      for (const Binding& binding : rule->pattern.match(root)) {
        const std::optional<std::string> reason =
            try_rewrite(graph, binding.nodes,
                        [&](Builder& builder) { return rule->rewrite(Match(binding, builder)); });
        if (!reason) return rule.get();
        if (first_reason.empty()) first_reason = *reason;
      }
      if (!first_reason.empty())
        report.declined.push_back({rule->name, to_string(root), first_reason});
    }
    return nullptr;
  }

  std::map<std::string, std::vector<std::shared_ptr<const Rule>>> by_root_;
};

}  // namespace

Expr Match::operator[](std::string_view name) const {
  for (const auto& [label, value] : binding_->values) {
    if (label == name) return (*builder_)(value);
  }
  return {};
}

const Node& Match::node(std::string_view name) const {
  const Expr value = (*this)[name];
  if (!value || !value->producer()) fail("the match has no node named '{}'", name);
  return *value->producer();
}

double Match::number(std::string_view name) const {
  const Expr value = (*this)[name];
  const std::optional<double> number = value ? value->scalar() : std::nullopt;
  if (!number) fail("the {} is not a constant", name);
  return *number;
}

Pass rule_pass(std::string name, std::string summary, std::vector<Rule> rules,
               std::vector<std::string> needs) {
  return {std::move(name), std::move(summary), std::move(needs), RuleSet(std::move(rules))};
}

}  // namespace solder
