#include "training/calls.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "solder/ir/bodies.h"
#include "solder/ir/gradient.h"
#include "solder/ir/limits.h"
#include "solder/ir/rectifiers.h"
#include "training/parameters.h"

namespace solder::passes {
namespace {

using Respelling = Expr (*)(const Exprs& x, const Attributes& a);

/// For an activation whose function body has a kink with another slope than PyTorch's. Else null.
Respelling respelling_of(const Node& node) {
  static const std::map<std::string, Respelling> kAll = {
      {"LeakyRelu",
       [](const Exprs& x, const Attributes& a) {
         return leaky_relu(x[0], x[0].scalar(a.get_or("alpha", 0.01F)));
       }},
      {"PRelu", [](const Exprs& x, const Attributes&) { return leaky_relu(x[0], x.at(1)); }},
      {"Elu",
       [](const Exprs& x, const Attributes& a) { return elu(x[0], a.get_or("alpha", 1.0F)); }},
      {"Selu",
       [](const Exprs& x, const Attributes& a) {
         return a.get_or("gamma", 1.05070102F) * elu(x[0], a.get_or("alpha", 1.67326319F));
       }},
      {"Celu",
       [](const Exprs& x, const Attributes& a) {
         const double alpha = a.get_or("alpha", 1.0F);
         const Expr passes = is_positive(x[0]);
         const Expr below = where(passes, x[0].scalar(0), x[0]) / alpha;
         return where(passes, x[0], alpha * (emit("Exp", {below}) - 1));
       }},
      {"HardSigmoid", [](const Exprs& x, const Attributes& a) {
         const Expr line = a.get_or("alpha", 0.2F) * x[0] + a.get_or("beta", 0.5F);
         return emit("Clip", {line, line.scalar(0), line.scalar(1)});
       }}};
  const auto found = kAll.find(node.op());
  return found == kAll.end() || !node.foreign().domain.empty() ? nullptr : found->second;
}

class CallInliner {
 public:
  /// Unless it `respells`, the activations that have a respelling stay as they are.
  CallInliner(Graph& graph, bool respells) : graph_(graph), builder_(graph), respells_(respells) {}

  /// Returns whether it had a body.
  bool replace(Node* call) {
    const size_t first = builder_.added().size();
    std::optional<Exprs> results;
    try {
      results = expand(graph_, *call, builder_(call->inputs()), 0);
    } catch (const Error& error) {
      fail("{}: {}", *call, error.what());
    }
    if (!results) return false;
    for (Value* old : call->outputs()) {
      if (!old) continue;
      // The copy takes the name, which an input or a result that is given twice cannot.
      Value* result = emit("Identity", {(*results)[old->slot()]}).value();
      if (!result->type().shape && old->type().shape) graph_.set_type(result, old->type());
      graph_.rename(result, std::string(old->name()));
      graph_.replace_all_uses(old, result);
    }
    for (Node* heir : std::span(builder_.added()).subspan(first)) {
      graph_.place_at(heir, *call);
      if (heir->name().empty()) graph_.rename(heir, call->name());
    }
    graph_.erase(call);
    return true;
  }

 private:
  /// For a node that is only carried: a result for each slot. Empty if it has no body.
  std::optional<Exprs> expand(const Graph& owner, const Node& call, Exprs operands, int depth) {
    if (depth > limits::kCallDepth) fail("functions nest more than {} deep", limits::kCallDepth);
    if (!call.foreign().captures.empty()) return std::nullopt;
    if (const Respelling respelling = respelling_of(call)) {
      if (respells_) return Exprs{respelling(operands, call.attributes())};
      return std::nullopt;
    }
    std::erase_if(operands, [](const Expr& x) { return !x; });
    std::vector<Type> types;
    for (const Expr& x : operands) types.push_back(x.type());
    const std::optional<Graph> body = function_body(owner, call, types);
    if (!body) return std::nullopt;

    std::unordered_map<const Value*, Expr> copies{{nullptr, Expr()}};
    for (size_t i = 0; i < operands.size(); ++i) copies[body->inputs()[i]] = operands[i];
    const auto copy_of = [&](const Value* value) {
      const auto [entry, is_new] = copies.try_emplace(value);
      if (is_new && !value->constant()) fail("{} is stored in an unsupported form", *value);
      if (is_new) entry->second = builder_(graph_.add_literal(*value->constant()));
      return entry->second;
    };
    for (const Node* node : body->nodes()) {
      Exprs inputs;
      for (const Value* x : node->inputs()) inputs.push_back(copy_of(x));
      std::optional<Exprs> results =
          node->def() ? std::nullopt : expand(*body, *node, inputs, depth + 1);
      if (!results) results = copy(*node, inputs);
      for (const Value* y : node->outputs()) {
        if (y) copies[y] = (*results)[y->slot()];
      }
    }
    Exprs results;
    auto output = body->outputs().begin();
    for (const Value* y : call.outputs()) results.push_back(y ? copy_of(output++->value) : Expr());
    return results;
  }

  Exprs copy(const Node& node, const Exprs& inputs) {
    NodeSpec spec = node.spec();
    spec.inputs = values_of(inputs);
    // Each call draws its own masks.
    for (const std::string& seed : stream_attributes(node)) spec.attributes.erase(seed);
    if (node.def()) return builder_.add(std::move(spec));
    const Node* carried = graph_.add_foreign_node(std::move(spec), node.foreign());
    for (Value* y : carried->outputs()) {
      if (y)
        graph_.set_type(y, respelling_of(node) ? inputs[0].type() : node.output(y->slot())->type());
    }
    return builder_(carried->outputs());
  }

  Graph& graph_;
  Builder builder_;
  bool respells_;
};

}  // namespace

void inline_local_functions(Graph& graph) {
  CallInliner inliner(graph, false);
  bool has_changed = false;
  for (Node* node : graph.nodes()) {
    if (!node->def() && !node->foreign().domain.empty()) has_changed |= inliner.replace(node);
  }
  if (has_changed) infer_types(graph);
}

void inline_standard_functions(Graph& graph, const Values& parameters, const std::string& loss) {
  const std::unordered_set<const Value*> reached = reached_from(graph, loss);
  std::unordered_set<const Value*> varying(parameters.begin(), parameters.end());
  std::vector<Node*> calls;
  for (Node* node : graph.nodes()) {
    bool is_between = false;
    for (size_t i = 0; i < node->inputs().size(); ++i)
      is_between |= varying.contains(node->input(i)) && carries_gradient(*node, i);
    if (!is_between) continue;
    varying.insert(node->outputs().begin(), node->outputs().end());
    const auto is_reached = [&](const Value* y) { return reached.contains(y); };
    if (!node->def() && std::ranges::any_of(node->outputs(), is_reached)) calls.push_back(node);
  }
  CallInliner inliner(graph, true);
  for (Node* call : calls) inliner.replace(call);
  if (!calls.empty()) infer_types(graph);
}

}  // namespace solder::passes
