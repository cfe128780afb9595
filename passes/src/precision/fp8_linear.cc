// Linear(x, w, b) -> Fp8Linear(x, w, b, states). A fused op takes the same states for each layer.
#include <algorithm>
#include <ranges>
#include <set>

#include "precision/policy.h"
#include "solder/ir/fused_ops.h"
#include "solder/ir/gradient.h"
#include "solder/ir/text.h"
#include "solder/passes/precision.h"
#include "training/data_parallel.h"
#include "training/state.h"

namespace solder {
namespace {

/// The stored tensors that `value` is put together from. Empty if anything else goes into it.
Values weights_behind(Value* value) {
  if (!value) return {};
  if (value->stored()) return {value};
  const Node* node = value->producer();
  if (!node || !node->def() ||
      !(node->def()->is_view || node->is("Concat") || node->is("Transpose") || node->is("Cast") ||
        node->is("Unscale")))
    return {};
  Values weights;
  for (Value* input :
       std::span(node->inputs()).first(node->is("Concat") ? node->inputs().size() : 1)) {
    const Values more = weights_behind(input);
    if (more.empty()) return {};
    weights.insert(weights.end(), more.begin(), more.end());
  }
  return weights;
}

/// Weights that were merged into one have their names joined by '+'.
std::vector<std::string> names_of(const Node& node, const Block::Stage& stage) {
  std::vector<std::string> names;
  for (const size_t slot : {stage.weight, stage.bias}) {
    for (const Value* weight : weights_behind(node.input(slot))) {
      for (const auto part : std::views::split(weight->name(), '+'))
        names.emplace_back(part.begin(), part.end());
    }
  }
  names.push_back(node.name());
  std::erase(names, "");
  return names;
}

class Fp8Conversion {
 public:
  Fp8Conversion(Graph& graph, const Fp8Options& options)
      : graph_(graph), builder_(graph), options_(options) {}

  void run(PassReport& report) {
    std::vector<std::pair<Node*, std::vector<Block::Stage>>> chosen;
    for (Node* node : graph_.nodes()) {
      policy_.decide(*node);
      if (node->def() && Block::describes(node->op()))
        chosen.emplace_back(node, choose_stages(*node, report));
    }
    for (const std::string& glob : options_.excluded) {
      if (!matched_.contains(glob))
        fail("no linear layer has a weight, a bias or a node that matches '{}'", glob);
    }
    for (const auto& [node, stages] : chosen) {
      if (!stages.empty()) convert(*node, stages);
      report.rewrites += stages.size();
    }
    for (Value* weight : options_.float16_master ? weights_ : Values()) {
      if (weight->dtype() == DType::float32 && is_graphs_own(weight) && !is_exempt(weight))
        store_scaled(weight);
    }
    passes::share_fp8_scales(graph_);
    remove_dead_code(graph_);
  }

 private:
  std::vector<Block::Stage> choose_stages(const Node& node, PassReport& report) {
    const Block block = Block::of(node.op(), node.attributes());
    std::vector<Block::Stage> stages;
    for (const Block::Stage& stage : {block.expand, block.project}) {
      if (!stage || is_excluded(names_of(node, stage)) || node.input(stage.scalings)) continue;
      if (const std::string reason = obstacle(node, stage); reason.empty()) {
        stages.push_back(stage);
      } else {
        report.declined.push_back({"fp8_linear", to_string(node), reason});
      }
    }
    return stages;
  }

  bool is_excluded(const std::vector<std::string>& names) {
    bool any = false;
    for (const std::string& glob : options_.excluded) {
      const auto matches = [&](const std::string& name) { return matches_glob(glob, name); };
      if (std::ranges::none_of(names, matches)) continue;
      matched_.insert(glob);
      any = true;
    }
    return any;
  }

  std::string obstacle(const Node& node, const Block::Stage& stage) {
    if (passes::is_kept_with_twins(node)) return "it is kept";
    if (!policy_.exemption(node).empty()) return std::string(policy_.exemption(node));
    const DType dtype = node.input(0)->dtype();
    if (dtype != DType::float32 && !is_half(dtype)) return str("it computes in {}", dtype);
    if (weights_behind(node.input(stage.weight)).empty()) return "its weight is not stored";
    if (!node.input(0)->type().shape) return "the rank of its input is not known";
    if (policy_.holds_counts(node.input(0)))
      return str("{} holds integers that FP8 would round", *node.input(0));
    const std::vector<Node*> twins = twins_of(node);
    if (twins.size() > 1 || (!twins.empty() && !mirrors(*twins[0], node)))
      return "its grad ops are not those that differentiating gives";
    return {};
  }

  void convert(Node& node, const std::vector<Block::Stage>& stages) {
    NodeSpec spec = node.spec();
    if (spec.op == "Linear") spec.op = "Fp8Linear";
    options_.recipe.write(spec.attributes);
    for (const Block::Stage& stage : stages) {
      const Fp8State state =
          Fp8State::add(builder_, new_name(names_of(node, stage)), options_.recipe);
      spec.inputs.resize(std::max(spec.inputs.size(), stage.scalings + 3));
      std::ranges::copy(values_of({state.input, state.weight, state.gradient}),
                        &spec.inputs[stage.scalings]);
      spec.outputs.resize(std::max(spec.outputs.size(), stage.next_scalings + 2));
      spec.outputs[stage.next_scalings] = spec.outputs[stage.next_scalings + 1] = true;
      for (Value* weight : weights_behind(node.input(stage.weight))) weights_.push_back(weight);
    }
    Node* converted = graph_.add_node(std::move(spec));
    graph_.place_at(converted, node);
    for (const Block::Stage& stage : stages) {
      for (const size_t i : {0, 1})
        passes::add_next(builder_(converted->input(stage.scalings + i)),
                         builder_(converted->output(stage.next_scalings + i)));
    }
    for (Node* twin : twins_of(node)) convert_twin(*twin, *converted, stages);
    replace(node, converted->outputs());
  }

  void convert_twin(Node& twin, const Node& forward, const std::vector<Block::Stage>& stages) {
    GradCall call{{builder_(forward.inputs()), forward.attributes(), twin.spec().outputs},
                  builder_(forward.outputs()),
                  {builder_(twin.input(0))}};
    call.wanted.resize(call.x.size());
    for (const Block::Stage& stage : stages) call.wanted[stage.scalings + 2] = true;
    const Values dx = values_of(emit_grad(forward.op(), call));
    for (const Block::Stage& stage : stages)
      passes::add_next(call.x[stage.scalings + 2], builder_(dx[stage.scalings + 2]));
    graph_.place_at(dx[stages[0].scalings + 2]->producer(), twin);
    replace(twin, dx);
  }

  void replace(Node& node, const Values& results) {
    for (Value* old : node.outputs()) {
      if (!old) continue;
      graph_.rename(results[old->slot()], old->name());
      graph_.set_type(results[old->slot()], old->type());
      graph_.replace_all_uses(old, results[old->slot()]);
    }
    graph_.erase(&node);
  }

  std::string new_name(const std::vector<std::string>& names) const {
    const std::string stem = names.empty() ? "linear" : names[0];
    std::string name = stem;
    for (int count = 2; find_state(graph_, StateRole::fp8_input, name); ++count)
      name = str("{}_{}", stem, count);
    return name;
  }

  /// An input that is only a default must keep its type, since a caller may set it.
  bool is_graphs_own(const Value* weight) const {
    return weight->constant() || graph_.header().state.contains(weight->name());
  }

  bool is_exempt(const Value* weight) const {
    return std::ranges::any_of(weight->uses(), [&](const Use& use) {
      return use.node && !policy_.exemption(*use.node).empty();
    });
  }

  void store_scaled(Value* weight) {
    if (weight->name().empty()) graph_.rename(weight, new_name({}));
    const ScaledTensor scaled = ScaledTensor::of(*weight->stored(), DType::float16);
    const std::vector<Use> readers(weight->uses().begin(), weight->uses().end());
    graph_.set_type(weight, Type::of(scaled.data));
    graph_.store(weight, scaled.data);
    graph_.set_carried(weight, {});
    const Expr scaling =
        builder_(graph_.add_initializer(weight->name() + ".scaling", scaled.scaling.state()));
    const Expr real = emit("Unscale", {builder_(weight), scaling});
    for (const Use& use : readers) std::ignore = graph_.redirect(use, real.value());

    const Expr updated = builder_(next_of(graph_, *weight));
    if (!updated) return;
    graph_.rename(updated.value(), "");
    passes::add_next(builder_(weight), updated);
  }

  Graph& graph_;
  Builder builder_;
  const Fp8Options& options_;
  passes::Policy policy_{graph_, DType::bfloat16};
  std::set<std::string> matched_;
  Values weights_;
};

}  // namespace

Pass fp8_linear(Fp8Options options) {
  options.recipe.check();
  return {
      .name = "fp8_linear",
      .summary = "Run linear layers as FP8 products, with delayed scaling",
      .needs = {"raise_linear"},
      .run = [options = std::move(options)](
                 Graph& graph, PassReport& report) { Fp8Conversion(graph, options).run(report); },
      .enters_bodies = false};
}

}  // namespace solder
