#include "solder/passes/rule.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <unordered_map>
#include <unordered_set>
#include <utility>

namespace solder {
namespace {

/// The matches that a pass has declined. One stands while any of its nodes is left, even if a
/// smaller match has since taken others.
class Misses {
 public:
  void add(Declined declined, const std::vector<Node*>& nodes) {
    // Outputs come first, so a larger match that this is part of has been declined by now.
    const auto includes_it = [&](size_t index) {
      const Miss& other = misses_[index];
      return other.size > nodes.size() && std::ranges::count(other.left, nodes.front()) > 0 &&
             other.declined.reason == declined.reason;
    };
    if (std::ranges::any_of(misses_of_[nodes.front()], includes_it)) return;
    std::pair key(nodes.front(), declined.rule);
    const auto [place, is_new] = places_.try_emplace(std::move(key), misses_.size());
    if (is_new) misses_.emplace_back();
    Miss& miss = misses_[place->second];
    if (nodes.size() < miss.size) return;
    miss = {std::move(declined), nodes, nodes.size()};
    for (const Node* node : nodes) misses_of_[node].push_back(place->second);
  }
  /// Before the graph gains a node, which could have the address of one that is gone.
  void keep_only(const std::vector<Node*>& nodes) {
    if (misses_.empty()) return;
    const std::unordered_set<const Node*> left(nodes.begin(), nodes.end());
    for (Miss& miss : misses_)
      std::erase_if(miss.left, [&](const Node* node) { return !left.contains(node); });
    std::erase_if(places_, [&](const auto& place) { return !left.contains(place.first.first); });
  }
  /// Inputs first.
  std::vector<Declined> standing() const {
    std::vector<Declined> all;
    for (const Miss& miss : std::views::reverse(misses_)) {
      if (!miss.left.empty()) all.push_back(miss.declined);
    }
    return all;
  }

 private:
  struct Miss {
    Declined declined;
    std::vector<Node*> left;
    size_t size = 0;
  };

  std::vector<Miss> misses_;
  std::map<std::pair<const Node*, std::string>, size_t> places_;    // By root and rule.
  std::unordered_map<const Node*, std::vector<size_t>> misses_of_;  // All that have ever held it.
};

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
    Misses misses;
    for (bool changed = true; changed;) {
      changed = false;
      for (const std::vector<Node*> nodes = graph.nodes();
           Node* node : std::views::reverse(nodes)) {
        const Rule* fired = node->erased() ? nullptr : rewrite_at(graph, *node, misses);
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
        misses.keep_only(graph.nodes());
      }
    }
    graph.release_unused();
    report.declined = misses.standing();
    for (Node* node : graph.nodes()) {
      for (const auto& rule : rules_for(*node)) {
        if (std::string flaw = rule->pattern.near_miss(*node); !flaw.empty())
          report.declined.push_back({rule->name, to_string(*node), std::move(flaw)});
      }
    }
  }

 private:
  const Rule* rewrite_at(Graph& graph, Node& root, Misses& misses) const {
    for (const auto& rule : rules_for(root)) {
      bool is_first = true;
      for (const Binding& binding : rule->pattern.match(root)) {
        const std::optional<std::string> reason = try_rewrite(
            graph, binding.nodes,
            [&](Builder& builder) { return rule->rewrite(Match(binding, builder)); }, rule->name);
        if (!reason) return rule.get();
        if (!reason->empty() && std::exchange(is_first, false))
          misses.add({rule->name, to_string(root), *reason}, binding.nodes);
      }
    }
    return nullptr;
  }

  std::span<const std::shared_ptr<const Rule>> rules_for(const Node& root) const {
    const auto found = by_root_.find(root.op());
    if (found == by_root_.end()) return {};
    return found->second;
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
