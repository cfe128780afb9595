// f(w) -> Ahead(f(w)), with a new output f(w.next), where f casts, joins or reorders weights for a
// library. The optimizer's region then takes f in, and no launch of the next step reads w for it.
#include <algorithm>
#include <array>

#include "lowering/sweep.h"
#include "solder/kernels/tape.h"

namespace solder::passes {
namespace {

class Former {
 public:
  Former(Graph& graph, const LoweringTarget& target) : graph_(graph), builder_(graph) {
    for (size_t i = 0; i < target.next_outputs.size(); ++i) {
      const std::optional<size_t> output = target.next_outputs[i];
      if (output && graph.outputs()[*output].value != graph.inputs()[i])
        next_[graph.inputs()[i]] = graph.outputs()[*output].value;
    }
  }

  size_t run() {
    std::vector<Node*> forms;
    for (Node* node : graph_.nodes()) {
      if (is_a_form(*node)) next_[forms.emplace_back(node)->output()] = nullptr;
    }
    return std::ranges::count_if(forms, [&](Node* node) { return form_ahead(*node); });
  }

 private:
  bool is_a_form(const Node& node) const {
    const auto is_carried = [&](const Value* x) { return next_.contains(x); };
    const auto is_known = [&](const Value* x) { return is_carried(x) || x->constant(); };
    return (node.is("Cast") || node.is("Concat") || node.is("Reorder")) && fits_a_tape(node) &&
           node.output()->type().is_static() && node.output()->type().rank() > 0 &&
           std::ranges::any_of(node.inputs(), is_carried) &&
           std::ranges::all_of(node.inputs(), is_known);
  }

  /// A region is better off with the weight itself.
  bool form_ahead(Node& form) {
    Value* now = form.output();
    std::vector<Use> uses;
    std::ranges::copy_if(now->uses(), std::back_inserter(uses),
                         [](const Use& use) { return use.node && !fits_a_tape(*use.node); });
    if (uses.empty()) return false;
    const size_t output = graph_.outputs().size();
    const size_t first = builder_.added().size();
    Value* ahead = emit("Ahead", {builder_(now)}, {{"output", output}}).value();
    graph_.place_at(ahead->producer(), form);
    graph_.add_output(
        {.name = str("ahead of step: {}", output), .value = next_of(now), .listed = false});
    for (const Use& use : uses) {
      if (!graph_.redirect(use, ahead)) fail("{} reads its own result", form);
    }
    graph_.announce({"form_weights_ahead", std::array{&form},
                     std::span(builder_.added()).subspan(first),
                     std::array{std::pair(now, ahead)}});
    return true;
  }

  Value* next_of(Value* value) {
    if (value->constant()) return value;
    if (Value* known = next_.at(value)) return known;
    NodeSpec spec = value->producer()->spec();
    for (Value*& input : spec.inputs) input = next_of(input);
    return next_[value] = builder_.add(std::move(spec))[0].value();
  }

  Graph& graph_;
  Builder builder_;
  /// Of each state, and of each form of those. A form's is null until it is needed.
  std::unordered_map<const Value*, Value*> next_;
};

}  // namespace

Pass form_weights_ahead(const LoweringTarget& target) {
  return {
      .name = "form_weights_ahead",
      .summary =
          "Leave it to the optimizer's kernel to cast, join and reorder the next step's weights",
      .run = [target](Graph& graph,
                      PassReport& report) { report.rewrites += Former(graph, target).run(); },
      .waits = true};
}

}  // namespace solder::passes
