#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "solder/ir/gradient.h"
#include "solder/ir/scaling.h"
#include "solder/passes/training.h"
#include "training/exports.h"
#include "training/state.h"

namespace solder {
namespace {

// An embedding's gradient needs a scatter that adds.
constexpr int kTrainingOpset = 17;

bool can_be_loss(const Value& value) {
  return is_float(value.dtype()) && value.type().shape && product(value.type().dims()) == 1;
}

Values default_parameters(const Graph& graph, const Value* loss) {
  std::unordered_set<const Value*> matters{loss};
  for (const std::vector<Node*> nodes = graph.nodes();
       const Node* node : std::views::reverse(nodes)) {
    if (std::ranges::none_of(node->outputs(), [&](const Value* y) { return matters.contains(y); }))
      continue;
    for (size_t i = 0; i < node->inputs().size(); ++i) {
      if (carries_gradient(*node, i)) matters.insert(node->input(i));
    }
  }
  Values parameters = graph.sources();
  std::erase_if(parameters, [&](const Value* value) {
    return !matters.contains(value) || !value->stored() || value->origin() == Origin::literal ||
           value->stored()->sizes().empty();
  });
  if (parameters.empty())
    fail("the loss depends on no floating-point initializer, so there is nothing to train");
  return parameters;
}

bool is_state(const Value* value) {
  return std::ranges::any_of(value->uses(), [](const Use& use) {
    return use.node && use.node->def() &&
           std::ranges::count(use.node->def()->state_inputs, use.index) > 0;
  });
}

Values chosen_parameters(const Graph& graph, const std::vector<std::string>& globs) {
  Values candidates = graph.sources();
  std::erase_if(candidates, [](const Value* value) {
    return !is_float(value->dtype()) || is_state(value) ||
           (value->origin() != Origin::initializer && value->origin() != Origin::input);
  });
  std::unordered_set<const Value*> chosen;
  for (const std::string& glob : globs) {
    bool any = false;
    for (const Value* value : candidates) {
      // An input with no stored value is data, unless it is asked for by its full name.
      if (value->name() != glob && !(value->stored() && passes::is_known_as(*value, glob)))
        continue;
      chosen.insert(value);
      any = true;
    }
    if (!any) fail("no floating-point initializer matches '{}'", glob);
  }
  std::erase_if(candidates, [&](const Value* value) { return !chosen.contains(value); });
  return candidates;
}

Values mark(Graph& graph, const GradOptions& options) {
  Values parameters = options.parameters.empty()
                          ? default_parameters(graph, graph.find(find_loss(graph, options.loss)))
                          : chosen_parameters(graph, options.parameters);
  for (const Value* frozen : chosen_parameters(graph, options.frozen))
    std::erase(parameters, frozen);
  if (parameters.empty()) fail("every parameter is frozen, so there is nothing to train");
  for (Value* parameter : parameters) graph.make_input(parameter);
  return parameters;
}

std::vector<std::string> names_of(const Values& values) {
  std::vector<std::string> names;
  for (const Value* value : values) names.push_back(value->name());
  return names;
}

}  // namespace

std::string find_loss(const Graph& graph, const std::string& requested) {
  std::vector<std::string> candidates;
  for (const auto& output : graph.outputs()) {
    const bool is_state = output.name.ends_with(".next") || output.name.ends_with(".grad");
    if (!is_state && can_be_loss(*output.value)) candidates.push_back(output.name);
  }
  if (requested.empty()) {
    if (std::ranges::count(candidates, "loss") > 0) return "loss";
    if (candidates.empty()) fail("no output is a floating-point scalar, so none can be the loss");
    if (candidates.size() > 1) fail("name the loss: it could be any of {}", join(candidates));
    return candidates[0];
  }
  const Value* loss = graph.find(requested);
  if (!loss) fail("there is no value '{}' to be the loss", requested);
  if (!can_be_loss(*loss))
    fail("the loss '{}' is {}, not a floating-point scalar", requested, loss->type());
  return requested;
}

std::vector<std::string> mark_parameters(Graph& graph, const GradOptions& options) {
  return names_of(mark(graph, options));
}

std::vector<std::string> differentiate(Graph& graph, const GradOptions& options) {
  if (std::ranges::any_of(graph.nodes(), [](const Node* node) { return is_grad(*node); })) {
    fail("the model is a training graph already");
  }
  Graph result = graph;
  const std::string loss_name = find_loss(result, options.loss);
  Value* loss = result.find(loss_name);
  if (std::ranges::count(result.outputs(), loss_name, &Graph::Output::name) == 0)
    result.add_output(loss_name, loss);
  const Values parameters = mark(result, options);
  result.header().opset = std::max(result.header().opset, kTrainingOpset);

  Builder builder(result);
  GradientTerms terms;
  terms[loss] = {builder(result.add_literal(Tensor::of(loss->dtype(), loss->type().sizes(), {1})))};
  Values sources;
  std::ranges::transform(parameters, std::back_inserter(sources), unscaled);
  backpropagate(builder, result.nodes(), sources, terms);
  for (Value* input : result.inputs()) {
    if (is_state(input) && terms.contains(input)) passes::add_next(builder(input), terms[input][0]);
  }
  for (Value* parameter : parameters) {
    const std::string name = parameter->name() + ".grad";
    if (std::ranges::count(result.outputs(), name, &Graph::Output::name) > 0)
      fail("the model has an output '{}' already", name);
    Value* source = unscaled(parameter);
    result.add_output(name, sum_terms(terms[source], builder(source)).value());
  }
  result.verify();
  std::vector<std::string> names = names_of(parameters);
  graph = std::move(result);
  return names;
}

}  // namespace solder
