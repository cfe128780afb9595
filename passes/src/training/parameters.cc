// Choosing what is trained.
#include "training/parameters.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "solder/ir/gradient.h"
#include "solder/ir/text.h"
#include "training/exports.h"

namespace solder {
namespace passes {
namespace {

using ValueSet = std::unordered_set<const Value*>;

ValueSet default_parameters(const Graph& graph, const Value* loss, const ValueSet& fixed) {
  ValueSet matters{loss};
  for (const std::vector<Node*> nodes = graph.nodes();
       const Node* node : std::views::reverse(nodes)) {
    if (std::ranges::none_of(node->outputs(), [&](const Value* y) { return matters.contains(y); }))
      continue;
    for (size_t i = 0; i < node->inputs().size(); ++i) {
      if (carries_gradient(*node, i)) matters.insert(node->input(i));
    }
  }
  std::erase_if(matters, [&](const Value* value) {
    return !value->stored() || value->origin() == Origin::literal ||
           value->stored()->sizes().empty() || fixed.contains(value);
  });
  if (matters.empty())
    fail("the loss depends on no floating-point weight, so there is nothing to train");
  return matters;
}

/// A full name takes only that value. A glob takes those of `fixed` only if it fits nothing else.
ValueSet matching(const Graph& graph, const std::vector<std::string>& globs,
                  const ValueSet& fixed) {
  Values candidates = graph.sources();
  std::erase_if(candidates, [](const Value* value) {
    return !is_float(value->dtype()) || is_state(value) ||
           (value->origin() != Origin::initializer && value->origin() != Origin::input);
  });
  ValueSet chosen;
  for (const std::string& glob : globs) {
    const auto fits = [&](const std::string& name) { return matches_glob(glob, name); };
    const bool is_a_name = std::ranges::count(candidates, glob, &Value::name) > 0;
    Values found = candidates;
    // An input with no stored value is data, unless it is asked for by its full name.
    std::erase_if(found, [&](const Value* x) {
      return is_a_name
                 ? x->name() != glob
                 : !x->stored() || !(fits(x->name()) || std::ranges::any_of(aliases_of(*x), fits));
    });
    if (found.empty()) fail("no floating-point initializer matches '{}'", glob);
    const auto is_fixed = [&](const Value* value) { return fixed.contains(value); };
    if (!std::ranges::all_of(found, is_fixed)) std::erase_if(found, is_fixed);
    chosen.insert(found.begin(), found.end());
  }
  return chosen;
}

}  // namespace

bool is_state(const Value* value) {
  return std::ranges::any_of(value->uses(), [](const Use& use) {
    return use.node && use.node->def() &&
           std::ranges::count(use.node->def()->state_inputs, use.index) > 0;
  });
}

Values mark(Graph& graph, const GradOptions& options) {
  const Values constants = non_weights(graph);
  const ValueSet fixed(constants.begin(), constants.end());
  ValueSet chosen =
      options.parameters.empty()
          ? default_parameters(graph, graph.find(find_loss(graph, options.loss)), fixed)
          : matching(graph, options.parameters, fixed);
  ValueSet frozen = matching(graph, options.frozen, {});
  const std::vector<TiedWeight> ties = tied_weights(graph);
  for (const auto& [weight, copy] : ties) {
    for (ValueSet* set : {&chosen, &frozen}) {
      if (set->erase(copy) > 0) set->insert(weight);
    }
  }
  Values parameters = graph.sources();
  std::erase_if(parameters,
                [&](const Value* x) { return !chosen.contains(x) || frozen.contains(x); });
  if (parameters.empty()) fail("every parameter is frozen, so there is nothing to train");
  for (Value* parameter : parameters) graph.make_input(parameter);
  Builder builder(graph);
  for (const auto& [weight, copy] : ties) {
    if (std::ranges::count(parameters, weight) > 0)
      graph.replace_all_uses(copy, transposed(builder(weight)).value());
  }
  if (!builder.added().empty()) graph.release_unused();
  return parameters;
}

std::vector<std::string> names_of(const Values& values) {
  std::vector<std::string> names;
  for (const Value* value : values) names.push_back(value->name());
  return names;
}

}  // namespace passes

std::vector<std::string> mark_parameters(Graph& graph, const GradOptions& options) {
  return passes::names_of(passes::mark(graph, options));
}

}  // namespace solder
