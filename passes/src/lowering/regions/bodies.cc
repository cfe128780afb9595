// A region's nodes as a graph of their own.
#include "lowering/regions/bodies.h"

#include <algorithm>

namespace solder::passes {
namespace {

class BodyWriter {
 public:
  BodyWriter(const Graph& graph, const Roles& roles, const Units& units)
      : roles_(roles), units_(units), body_(graph.registry()) {}

  void add_part(const Unit& region) {
    Members inside = region.members;
    for (const Node* node : region.members) gather(*node, true, region, inside);
    // Two parts may each have a copy of one node, which another region owns.
    std::unordered_map<const Value*, Value*> copies;
    for (Node* node : units_.sorted(inside)) {
      (region.members.contains(node) ? result_.members : result_.helpers).push_back(node);
      NodeSpec spec = node->spec();
      for (Value*& x : spec.inputs)
        x = x && inside.contains(x->producer()) ? copies.at(x) : from_outside(x);
      const Node* copy = body_.add_node(std::move(spec));
      for (const Value* y : node->outputs()) {
        if (y) body_.set_type(copies[y] = copy->output(y->slot()), y->type());
      }
    }
    const std::vector<Need> results = units_.exports(region);
    for (const Need& need : results) {
      body_.add_output(str("y{}", result_.outputs.size()), copies.at(need.value));
      result_.outputs.push_back(need.value);
    }
    result_.fusion.parts.push_back(std::ssize(results));
  }

  std::optional<PendingFusion> finish() && {
    if (result_.inputs.empty() || !has_static_sizes()) return std::nullopt;
    result_.fusion.body = std::make_shared<Graph>(std::move(body_));
    return std::move(result_);
  }

 private:
  /// Adds the views that a node reads through, and whatever lies between it and a member's sizes.
  void gather(const Node& node, bool elements, const Unit& region, Members& inside) {
    for (size_t slot = 0; slot < node.inputs().size(); ++slot) {
      Node* source = node.input(slot) ? node.input(slot)->producer() : nullptr;
      const Role role = source ? roles_.of(*source) : Role::outsider;
      if (role != Role::view && role != Role::sizes) continue;
      const bool is_read = role == Role::view && elements && Roles::reads_elements(node, slot);
      const auto is_member = [&](const Need& x) {
        return region.members.contains(x.value->producer());
      };
      if (!is_read && std::ranges::none_of(roles_.needs_of(*source), is_member)) continue;
      if (inside.insert(source).second || (is_read && role == Role::view))
        gather(*source, is_read, region, inside);
    }
  }

  Value* from_outside(Value* value) {
    if (!value) return nullptr;
    Value*& copy = outer_[value];
    if (copy) return copy;
    const Tensor* known = value->constant();
    if (known && known->size() == 1) return copy = body_.add_literal(*known);
    result_.inputs.push_back(value);
    return copy = body_.add_input(str("x{}", body_.inputs().size()), value->type());
  }

  // A plan computes sizes that mere inference cannot follow.
  bool has_static_sizes() const {
    if (std::ranges::all_of(result_.inputs, [&](const Value* x) { return roles_.sized(x) == x; }))
      return true;
    Values arguments;
    for (const Value* x : result_.inputs) arguments.push_back(const_cast<Value*>(roles_.sized(x)));
    const SizedBody sized(body_, arguments);
    return std::ranges::all_of(body_.nodes(), [&](const Node* node) {
      return std::ranges::all_of(
          node->outputs(), [&](const Value* y) { return !y || sized[*y].type().is_static(); });
    });
  }

  const Roles& roles_;
  const Units& units_;
  Graph body_;
  std::unordered_map<const Value*, Value*> outer_;
  PendingFusion result_;
};

}  // namespace

std::optional<PendingFusion> PendingFusion::of(const Graph& graph, const Roles& roles,
                                               const Units& units,
                                               const std::vector<Unit*>& regions) {
  BodyWriter writer(graph, roles, units);
  for (const Unit* region : regions) writer.add_part(*region);
  return std::move(writer).finish();
}

}  // namespace solder::passes
