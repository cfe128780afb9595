#include <algorithm>
#include <set>

#include "solder/ir/gradient.h"
#include "solder/ir/scaling.h"
#include "solder/passes/training.h"
#include "training/parameters.h"
#include "training/state.h"

namespace solder {
namespace {

// An embedding's gradient needs a scatter that adds.
constexpr int kTrainingOpset = 17;

bool can_be_loss(const Value& value) {
  return is_float(value.dtype()) && value.type().shape && product(value.type().dims()) == 1;
}

}  // namespace

std::string find_loss(const Graph& graph, const std::string& requested) {
  std::set<std::string_view> of_state;
  for (const auto& [name, entry] : graph.header().state)
    of_state.insert({entry.gradient, entry.next});
  std::vector<std::string> candidates;
  for (const auto& output : graph.outputs()) {
    if (!of_state.contains(output.name) && can_be_loss(*output.value))
      candidates.push_back(output.name);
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

std::vector<std::string> differentiate(Graph& graph, const GradOptions& options) {
  if (std::ranges::any_of(graph.nodes(), [](const Node* node) { return is_grad(*node); })) {
    fail("the model is a training graph already");
  }
  Graph result = graph;
  const std::string loss_name = find_loss(result, options.loss);
  if (!result.has_output(loss_name)) result.add_output(loss_name, result.find(loss_name));
  const Values parameters = passes::mark(result, options);
  const Value* loss = result.find(loss_name);
  result.header().opset = std::max(result.header().opset, kTrainingOpset);

  Builder builder(result);
  GradientTerms terms;
  terms[loss] = {builder(result.add_literal(Tensor::of(loss->dtype(), loss->type().sizes(), {1})))};
  Values sources;
  std::ranges::transform(parameters, std::back_inserter(sources), unscaled);
  backpropagate(builder, result.nodes(), sources, terms);
  for (Value* input : result.inputs()) {
    if (passes::is_state(input) && terms.contains(input))
      passes::add_next(builder(input), terms[input][0]);
  }
  for (Value* parameter : parameters) {
    Value* source = unscaled(parameter);
    add_gradient(result, *parameter, sum_terms(terms[source], builder(source)).value());
  }
  result.verify();
  std::vector<std::string> names = passes::names_of(parameters);
  graph = std::move(result);
  return names;
}

}  // namespace solder
