#include "lowering/regions/roles.h"

#include <algorithm>
#include <ranges>

#include "lowering/sweep.h"
#include "solder/ir/op_geometry.h"
#include "solder/kernels/views.h"

namespace solder::passes {

bool is_only_generated(const Node& node) {
  if (node.def()->is_for_plans) return true;
  return !node.def()->scalar && node.def()->kind != OpKind::reduction && !node.is("Concat");
}

Roles::Roles(const Graph& graph, const LoweringTarget& target)
    : target_(target), nodes_(graph.nodes()), facts_(nodes_.size()) {
  if (!std::ranges::all_of(graph.inputs(), &Type::is_static, &Value::type))
    sample_.emplace(graph, target.input_types, kMostFoldedInSamples);
  for (const Node* node : nodes_) {
    if (sample_) sample_->copy(*node);
    Facts facts{.position = facts_.size(),
                .is_decided = is_pure(*node) && !node->def()->is_for_plans};
    for (size_t slot = 0; slot < node->inputs().size(); ++slot) {
      const Value* x = node->input(slot);
      if (x && !x->constant() && std::ranges::count(node->def()->type_inputs, slot) == 0 &&
          !(x->producer() && facts_.at(x->producer()).is_decided))
        facts.is_decided = false;
    }
    facts.role = choose(*node, facts.is_decided);
    for (size_t slot = 0; slot < node->inputs().size(); ++slot)
      add_needs(node->input(slot), facts.role != Role::sizes && reads_elements(*node, slot),
                facts.needs);
    if (facts.role == Role::sizes) {
      std::unordered_set<const Value*> seen;
      std::erase_if(facts.needs, [&](const Need& x) { return !seen.insert(x.value).second; });
    }
    facts_[node] = std::move(facts);
  }
  for (const Graph::Output& output : graph.outputs()) add_needs(output.value, true, results_);
  dismiss_unread();
}

bool Roles::reads_elements(const Node& node, size_t slot) {
  if (is_filter(node)) return slot == 0 || (node.is("MaxPoolGrad") && slot == kPlacesOfMaxima);
  return std::ranges::count(node.def()->type_inputs, slot) == 0 &&
         std::ranges::count(node.def()->static_inputs, slot) == 0;
}

Role Roles::choose(const Node& node, bool is_decided) const {
  // Each region would get a copy of the whole of a wide Split.
  constexpr size_t kMostParts = 16;
  if ((node.def()->is_view || is_strided_view(node)) && node.outputs().size() <= kMostParts) {
    const bool is_free =
        bits(node.input(0)->dtype()) >= 8 && (!node.is("Transpose") || keeps_rows(node));
    if (is_free) return Role::view;
  }
  if (is_decided) return Role::sizes;
  const bool is_left_to_regions =
      target_.regions == Regions::generated || node.def()->scalar || !is_only_generated(node);
  return fits_a_tape(node) && is_left_to_regions && !target_.has_own_kernel(node) ? Role::member
                                                                                  : Role::outsider;
}

/// Any other is better copied in tiles than read against the grain.
bool Roles::keeps_rows(const Node& transpose) const {
  Ints order = permutation(transpose.attributes(), sized(transpose.input(0))->type().rank());
  std::erase_if(order,
                [&](int64_t axis) { return sized(transpose.input(0))->type().dim(axis) == 1; });
  return order.empty() || order.back() == std::ranges::max(order);
}

void Roles::add_needs(Value* value, bool elements, std::vector<Need>& needs) const {
  if (!value) return;
  const Node* node = value->producer();
  const Facts* facts = node ? &facts_.at(node) : nullptr;
  if (!facts || (facts->role != Role::view && facts->role != Role::sizes)) {
    if (node || elements) needs.push_back({value, elements});
    return;
  }
  for (const Need& need : facts->needs) {
    if (need.value->producer() || elements)
      needs.push_back({need.value, elements && need.elements});
  }
}

// A decomposition may leave nodes that are there only to be measured.
void Roles::dismiss_unread() {
  std::unordered_set<const Node*> read;
  const auto note = [&](const std::vector<Need>& needs) {
    for (const Need& need : needs) {
      if (need.elements) read.insert(need.value->producer());
    }
  };
  note(results_);
  for (const Node* node : std::views::reverse(nodes_)) {
    Facts& facts = facts_.at(node);
    if (facts.role != Role::member && facts.role != Role::outsider) continue;
    if (read.contains(node)) {
      note(facts.needs);
      continue;
    }
    facts.role = Role::outsider;
    for (Need& need : facts.needs) need.elements = false;
  }
}

}  // namespace solder::passes
