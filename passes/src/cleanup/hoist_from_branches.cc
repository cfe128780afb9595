// If(c) {f(w)…} else {f(w)…} -> v = f(w), If(c) {v…} else {v…}. There f(w) can fold, which within
// each branch would store w twice.
#include <algorithm>
#include <array>
#include <unordered_map>

#include "builtin.h"
#include "solder/ir/bodies.h"
#include "solder/ir/op.h"

namespace solder::passes {
namespace {

bool folds_without_growing(const Node& node) {
  if (!is_pure(node) || !node.def()->folds || node.is_kept()) return false;
  const auto bytes_of = [](const Values& values) -> std::optional<size_t> {
    size_t bytes = 0;
    for (const Value* value : values) {
      if (value && !value->type().is_static()) return std::nullopt;
      if (value) bytes += byte_size(value->dtype(), value->type().sizes());
    }
    return bytes;
  };
  const std::optional<size_t> read = bytes_of(node.inputs());
  const std::optional<size_t> written = bytes_of(node.outputs());
  return read && written && *written <= *read &&
         std::ranges::none_of(node.outputs(), [](const Value* y) { return y && y->is_output(); });
}

class BranchHoister {
 public:
  BranchHoister(Graph& graph, Node& node)
      : graph_(graph),
        node_(node),
        bodies_(node.foreign().bodies),
        branches_{*bodies_[0].graph, *bodies_[1].graph} {}

  size_t run() {
    for (Value* first : branches_[0].sources()) {
      Value* second = branches_[1].find_source(first->name());
      if (!second || !bodies_[0].is_capture(*first) || !bodies_[1].is_capture(*second)) continue;
      Value* outer = node_.captured(first->name());
      if (outer->constant() && outer->uses().size() == 1 &&
          !graph_.header().shared_tensors.contains(outer->constant()->data()))
        shared_[first] = {second, outer};
    }
    size_t count = 0;
    for (Node* node : branches_[0].nodes()) {
      Node* twin = twin_of(*node);
      if (!twin) continue;
      hoist({node, twin});
      ++count;
    }
    if (count == 0) return 0;
    for (size_t i = 0; i < branches_.size(); ++i) {
      branches_[i].release_unused();
      bodies_[i].graph = std::make_shared<const Graph>(std::move(branches_[i]));
    }
    set_bodies(graph_, node_, std::move(bodies_), hoisted_);
    return count;
  }

 private:
  /// For a value of the first branch, the same in the second and outside.
  struct Shared {
    Value* second = nullptr;
    Value* outer = nullptr;
  };

  /// The node of the second branch that does the same, if the two alone read their weights.
  Node* twin_of(const Node& node) const {
    const auto is_weight = [&](const Value* x) {
      return shared_.contains(x) && x->uses().size() == 1 &&
             shared_.at(x).second->uses().size() == 1;
    };
    const auto weight = std::ranges::find_if(node.inputs(), is_weight);
    if (weight == node.inputs().end() || !folds_without_growing(node)) return nullptr;
    Node* twin = shared_.at(*weight).second->uses()[0].node;
    const auto is_same = [&](const Value* a, const Value* b) {
      constexpr size_t kSmall = 64;
      if (!a || !b) return a == b;
      if (is_weight(a)) return shared_.at(a).second == b;
      return a->constant() && b->constant() && a->constant()->byte_size() <= kSmall &&
             *a->constant() == *b->constant();
    };
    const bool is_twin = twin && twin->def() == node.def() && folds_without_growing(*twin) &&
                         twin->attributes() == node.attributes() &&
                         twin->spec().outputs == node.spec().outputs &&
                         std::ranges::equal(node.inputs(), twin->inputs(), is_same);
    return is_twin ? twin : nullptr;
  }

  void hoist(const std::array<Node*, 2>& twins) {
    Values inputs = twins[0]->inputs();
    for (Value*& x : inputs) {
      if (x) x = shared_.contains(x) ? shared_.at(x).outer : graph_.add_literal(*x->constant());
    }
    Node* hoisted = graph_.add_copy(*twins[0], std::move(inputs));
    graph_.place_at(hoisted, node_);
    for (Value* outer : hoisted->outputs()) {
      if (!outer) continue;
      const std::string name = unused_name();
      hoisted_[name] = outer;
      std::array<Value*, 2> inner{};
      for (size_t i = 0; i < inner.size(); ++i) {
        inner[i] = branches_[i].add_input(name, outer->type());
        bodies_[i].captures[name] = {outer->type()};
        branches_[i].replace_all_uses(twins[i]->output(outer->slot()), inner[i]);
      }
      shared_[inner[0]] = {inner[1], outer};
    }
    for (size_t i = 0; i < twins.size(); ++i) branches_[i].erase(twins[i]);
  }

  std::string unused_name() {
    for (;;) {
      std::string name = str("hoisted {}", next_name_++);
      const auto has_it = [&](const Graph& x) { return x.find_source(name) || x.has_output(name); };
      if (std::ranges::none_of(branches_, has_it)) return name;
    }
  }

  Graph& graph_;
  Node& node_;
  std::vector<Body> bodies_;
  std::array<Graph, 2> branches_;
  std::unordered_map<const Value*, Shared> shared_;
  std::map<std::string, Value*> hoisted_;
  size_t next_name_ = 0;
};

}  // namespace

size_t hoist_from_branches(Graph& graph) {
  size_t count = 0;
  for (Node* node : graph.nodes()) {
    if (node->foreign().bodies.size() == 2 && !node->is_kept())
      count += BranchHoister(graph, *node).run();
  }
  return count;
}

}  // namespace solder::passes
