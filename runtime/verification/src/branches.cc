#include "branches.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <unordered_set>

#include "input_uses.h"
#include "inputs.h"
#include "made_up.h"
#include "runner.h"

namespace solder {
namespace {

/// What a graph's branches depend on.
struct Conditions {
  Values flags;  ///< Of the Ifs of the main graph.
  Values inputs;
  std::set<double> thresholds = {0};
  bool reads_sizes = false;
  bool has_inner_branches = false;  ///< Whose conditions Solder does not see.

  explicit Conditions(const Graph& graph) {
    constexpr std::string_view kBranch = "then_branch";
    for (const Node* node : graph.nodes()) {
      if (node->def()) continue;
      const std::string& carried = node->spec().carried;
      const bool is_if = node->op() == "If" && node->foreign().domain.empty();
      if (is_if) flags.push_back(node->input(0));
      has_inner_branches |=
          carried.find(kBranch) != (is_if ? carried.rfind(kBranch) : std::string::npos);
      for (const Body& body : node->foreign().bodies) look_inside(*body.graph);
    }
    has_inner_branches |= graph.header().carried.find(kBranch) != std::string::npos;
    trace(flags);
    if (has_inner_branches) trace(graph.inputs());
  }

 private:
  void look_inside(const Graph& body) {
    const Conditions inner(body);
    has_inner_branches |= inner.has_inner_branches || !inner.flags.empty();
    reads_sizes |= inner.reads_sizes;
    thresholds.insert(inner.thresholds.begin(), inner.thresholds.end());
  }

  void trace(Values pending) {
    while (!pending.empty()) {
      Value* value = pending.back();
      pending.pop_back();
      if (!value || !seen_.insert(value).second) continue;
      if (value->origin() == Origin::input) inputs.push_back(value);
      const Node* node = value->producer();
      if (!node) continue;
      reads_sizes |= node->is("Shape") || node->is("Size");
      for (Value* operand : node->inputs()) {
        pending.push_back(operand);
        const std::optional<double> number = operand ? operand->scalar() : std::nullopt;
        if (number && std::isfinite(*number) && value->dtype() == DType::boolean)
          thresholds.insert(*number);
      }
    }
  }

  std::unordered_set<const Value*> seen_;
};

/// Floats keep some of their variety, and the sign of `number`, unless they must equal it.
Tensor filled(const Value& input, const Tensor& usual, double number, bool is_exact) {
  Tensor tensor(usual.dtype(), usual.sizes());
  if (const auto limit = is_float(usual.dtype()) ? std::nullopt : index_limit(input))
    number = std::clamp(number, 0.0, static_cast<double>(std::max<int64_t>(*limit - 1, 0)));
  const bool varies = is_float(usual.dtype()) && !is_exact;
  for (int64_t i = 0, count = tensor.size(); i < count; ++i)
    tensor.set(i, varies ? number * (1 + usual.at(i) / 4) : number);
  return tensor;
}

/// Each variation of the usual inputs that may change a condition, until `visit` returns false.
template <class Visit>
void for_each_variation(const Graph& graph, const Conditions& conditions, const Ints& room,
                        const VerifyOptions& options, Visit visit) {
  const auto sized = [&](const Ints& choices) {
    return make_up_inputs(graph, choose_sizes(graph, options.sizes, options.inputs, choices),
                          options.seed, options.inputs);
  };
  const Tensors usual = sized(room);
  if (!visit(usual)) return;
  constexpr double kLargestSize = 1024;
  for (const double threshold : conditions.thresholds) {
    const double reach = 1 + std::abs(threshold);
    for (const double number : {threshold + reach, threshold - reach, threshold / 2, threshold}) {
      Tensors together = usual;
      for (const Value* input : conditions.inputs) {
        const auto generated = usual.find(input->name());
        const Tensor& before = generated != usual.end() ? generated->second : *input->stored();
        if (options.inputs.contains(input->name()) || !is_numeric(input->dtype()) ||
            (input->stored() && before.size() > 1))
          continue;
        Tensors alone = usual;
        together[input->name()] = alone[input->name()] =
            filled(*input, before, number, number == threshold);
        if (alone != usual && !visit(alone)) return;
      }
      if (conditions.inputs.size() > 1 && together != usual && !visit(together)) return;
    }
    for (const double size : {threshold, threshold + 1}) {
      if (conditions.reads_sizes && size >= 1 && size <= kLargestSize &&
          !visit(sized({static_cast<int64_t>(size)})))
        return;
    }
  }
}

/// It computes the conditions, and nothing else.
std::unique_ptr<Runner> probe_of(const Graph& graph, uint64_t seed) {
  Graph probe = graph;
  const Values flags = Conditions(probe).flags;
  probe.keep_first_outputs(0);
  for (size_t i = 0; i < flags.size(); ++i) probe.add_output(std::to_string(i), flags[i]);
  return own_runner(probe, make_device("cpu"), seed);
}

}  // namespace

std::vector<Tensors> inputs_for_branches(const Graph& graph, const Ints& room,
                                         const VerifyOptions& options) {
  const Conditions conditions(graph);
  if (conditions.flags.empty() && !conditions.has_inner_branches) return {};
  constexpr size_t kMostChosen = 24;
  int probes_left = 200;
  const std::unique_ptr<Runner> probe = probe_of(graph, options.seed);
  std::set<std::pair<std::string, bool>> sides;
  std::vector<Tensors> chosen;
  const auto consider = [&](const Tensors& inputs) {
    const size_t before = sides.size();
    const bool is_blind = conditions.has_inner_branches || failure_of([&] {
                            for (const auto& [name, flag] : probe->step(0, inputs))
                              sides.emplace(name, flag.size() > 0 && flag.at(0) != 0);
                          });
    if (is_blind || sides.size() > before) chosen.push_back(inputs);
    return --probes_left > 0 && chosen.size() < kMostChosen &&
           (is_blind || sides.size() < 2 * conditions.flags.size());
  };
  failure_of([&] { for_each_variation(graph, conditions, room, options, consider); });
  return chosen;
}

}  // namespace solder
