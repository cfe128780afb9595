// Choosing what is trained.
#include "training/parameters.h"

#include <algorithm>
#include <ranges>

#include "solder/ir/gradient.h"
#include "solder/ir/op_attributes.h"
#include "solder/ir/recurrence.h"
#include "solder/ir/state.h"
#include "solder/ir/text.h"
#include "training/calls.h"
#include "training/findings.h"
#include "training/weights.h"

namespace solder {
namespace passes {
namespace {

using ValueSet = std::unordered_set<const Value*>;

bool any_fits(const std::vector<std::string>& globs, const std::string& name) {
  return std::ranges::any_of(globs, [&](const auto& glob) { return matches_glob(glob, name); });
}

/// An exporter joins a recurrent layer's directions, and its two biases, in one tensor.
void require_whole_tensor(const Value& weight, const std::vector<std::string>& globs) {
  const auto is_layer = [](const Use& use) { return use.node && is_recurrent(*use.node); };
  if (std::ranges::none_of(weight.uses(), is_layer) || any_fits(globs, weight.name())) return;
  std::vector<std::string> parts = aliases_of(weight);
  std::erase_if(parts, [](const std::string& name) { return !matches_glob("*_?h_l*", name); });
  if (std::ranges::all_of(parts, [&](const std::string& name) { return any_fits(globs, name); }))
    return;
  fail(
      "the exporter joined {} in {}, so they train or freeze only together; name them all, or {}, "
      "or with TorchScript do_constant_folding=False",
      join(parts), weight, kDynamoAdvice);
}

class Choice {
 public:
  Choice(Graph& graph, const GradOptions& options, Findings findings)
      : graph_(graph), options_(options), found_(std::move(findings)) {
    for (Value* value : graph.sources()) {
      if (is_float(value->dtype()) && !is_state(value) &&
          (value->origin() == Origin::initializer || value->origin() == Origin::input))
        candidates_.push_back(value);
    }
  }

  Values make() {
    read_padding_rows();
    if (!options_.as_exported) cut_gradients(graph_, found_);
    ValueSet chosen = options_.parameters.empty() ? usual() : asked_for();
    ValueSet frozen = matching(options_.frozen, {});
    for (const TiedWeight& tie : found_.ties) {
      for (ValueSet* set : {&chosen, &frozen}) {
        if (set->erase(tie.copy) > 0) set->insert(tie.weight);
      }
    }
    const bool had_any = !chosen.empty();
    for (const Value* value : frozen) chosen.erase(value);
    for (const Obstacle& obstacle : found_.obstacles) {
      if (stands(obstacle, chosen)) throw Error(obstacle.message);
    }
    if (!had_any)
      fail("the loss depends on no floating-point weight, so there is nothing to train");
    if (chosen.empty()) fail("every parameter is frozen, so there is nothing to train");
    Values parameters = candidates_;
    std::erase_if(parameters, [&](const Value* x) { return !chosen.contains(x); });
    for (Value* parameter : parameters) declare_state(graph_, parameter, StateRole::parameter);
    tie_copies(chosen);
    return parameters;
  }

 private:
  ValueSet usual() const {
    ValueSet chosen = reached_from(graph_, options_.loss);
    std::erase_if(chosen, [&](const Value* x) {
      return !may_be_weight(*x) || found_.constants.contains(x) ||
             (x->stored()->sizes().empty() && !found_.parameters.contains(x));
    });
    return chosen;
  }

  ValueSet asked_for() const {
    ValueSet chosen = matching(options_.parameters, found_.constants);
    // What is only behind a detach has no gradient in PyTorch, so that it does not even decay.
    const ValueSet reached = found_.detached.empty() ? chosen : reached_from(graph_, options_.loss);
    std::erase_if(chosen, [&](const Value* x) {
      const bool is_constant = x->stored() && x->stored()->sizes().empty() &&
                               !found_.parameters.contains(x) &&
                               (is_anonymous(*x) || x->name().starts_with('/'));
      return (is_constant || !reached.contains(x)) &&
             std::ranges::count(options_.parameters, x->name()) == 0;
    });
    return chosen;
  }

  /// A full name takes only that value. A glob takes those of `fixed` only if it fits nothing else.
  ValueSet matching(const std::vector<std::string>& globs, const ValueSet& fixed) const {
    ValueSet chosen;
    for (const std::string& glob : globs) {
      const auto fits = [&](const std::string& name) { return matches_glob(glob, name); };
      const bool is_a_name = std::ranges::count(candidates_, glob, &Value::name) > 0;
      Values found = candidates_;
      // An input with no stored value is data, unless it is asked for by its full name.
      std::erase_if(found, [&](const Value* x) {
        return is_a_name ? x->name() != glob
                         : !x->stored() ||
                               !(fits(x->name()) || std::ranges::any_of(aliases_of(*x), fits));
      });
      const auto concerns = [&](const Obstacle& x) { return std::ranges::any_of(x.lost, fits); };
      if (found.empty() && std::ranges::none_of(found_.obstacles, concerns))
        fail("no floating-point initializer matches '{}'", glob);
      const auto is_fixed = [&](const Value* value) { return fixed.contains(value); };
      if (!std::ranges::all_of(found, is_fixed)) std::erase_if(found, is_fixed);
      for (const Value* value : found) require_whole_tensor(*value, globs);
      chosen.insert(found.begin(), found.end());
    }
    return chosen;
  }

  void read_padding_rows() {
    for (const auto& [glob, row] : options_.padding_rows) {
      const ValueSet tables = matching({glob}, {});
      const auto reads_one = [&](const Node* node) {
        return node->is("Gather") && tables.contains(node->input(0)) &&
               node->attributes().as<attr::Axis>().axis == 0 && node->input(0)->type().rank() == 2;
      };
      std::erase_if(found_.paddings,
                    [&](const auto& padding) { return reads_one(padding.lookup); });
      bool is_read = false;
      for (Node* node : graph_.nodes()) {
        if (!reads_one(node)) continue;
        is_read = true;
        const int64_t rows = node->input(0)->type().dim(0).value();
        if (row && (*row < -rows || *row >= rows))
          fail("{} has {} rows, so its padding row cannot be {}", *node->input(0), rows, *row);
        if (row) found_.paddings.push_back({node, *row < 0 ? *row + rows : *row});
      }
      if (!is_read) fail("'{}' is no embedding's table, so it has no padding row", glob);
      has_padding_setting_.insert(tables.begin(), tables.end());
    }
  }

  bool stands(const Obstacle& obstacle, const ValueSet& trained) const {
    if (obstacle.remedy == Obstacle::Remedy::exporting) return true;
    const bool is_usual =
        options_.parameters.empty() || obstacle.remedy == Obstacle::Remedy::freezing;
    if (obstacle.remedy == Obstacle::Remedy::choosing && !is_usual) return false;
    const auto is_concerned = [&](const Value* value) {
      return trained.contains(value) && !(obstacle.remedy == Obstacle::Remedy::padding_row &&
                                          has_padding_setting_.contains(value));
    };
    const auto is_wanted = [&](const std::string& name) {
      return (is_usual || any_fits(options_.parameters, name)) && !any_fits(options_.frozen, name);
    };
    return std::ranges::any_of(obstacle.values, is_concerned) ||
           std::ranges::any_of(obstacle.lost, is_wanted);
  }

  void tie_copies(const ValueSet& trained) {
    Builder builder(graph_);
    for (const auto& [weight, copy, is_transposed] : found_.ties) {
      if (!trained.contains(weight)) continue;
      const Expr one = builder(weight);
      graph_.replace_all_uses(
          copy, (is_transposed ? transposed(one) : reshape(one, copy->type().sizes())).value());
    }
    if (!builder.added().empty()) graph_.release_unused();
  }

  Graph& graph_;
  const GradOptions& options_;
  Findings found_;
  Values candidates_;
  ValueSet has_padding_setting_;
};

}  // namespace

ValueSet reached_from(const Graph& graph, const std::string& loss) {
  ValueSet reached{graph.find(find_loss(graph, loss))};
  for (const std::vector<Node*> nodes = graph.nodes();
       const Node* node : std::views::reverse(nodes)) {
    if (std::ranges::none_of(node->outputs(), [&](const Value* y) { return reached.contains(y); }))
      continue;
    for (size_t i = 0; i < node->inputs().size(); ++i) {
      if (carries_gradient(*node, i)) reached.insert(node->input(i));
    }
  }
  return reached;
}

bool is_state(const Value* value) {
  return std::ranges::any_of(value->uses(), [](const Use& use) {
    return use.node && use.node->def() &&
           std::ranges::count(use.node->def()->state_inputs, use.index) > 0;
  });
}

Values mark(Graph& graph, const GradOptions& options) {
  Values marked;
  for (const StateRow& row : state_rows(graph)) {
    if (row.role == StateRole::parameter) marked.push_back(row.input);
  }
  if (marked.empty()) {
    expose_to_training(graph, options);
    if (!options.as_exported) restore_export(graph);
    marked = Choice(graph, options, examine_export(graph, options.as_exported)).make();
    inline_standard_functions(graph, marked, options.loss);
    PassManager({new_pass("unpack_sequences")}).apply(graph);  // They have no gradient.
    return marked;
  }
  if (options.parameters.empty() && options.frozen.empty()) return marked;
  // The export has been dealt with, and this only chooses anew.
  const GradOptions again{
      .loss = options.loss,
      .parameters = options.parameters.empty() ? names_of(marked) : options.parameters,
      .frozen = options.frozen,
      .as_exported = true};
  marked = Choice(graph, again, examine_export(graph, true)).make();
  inline_standard_functions(graph, marked, options.loss);
  return marked;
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
