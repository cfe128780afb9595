#include "bounds_guard.h"

#include <algorithm>

#include "solder/ir/recurrence.h"

namespace solder {
namespace {

bool trusts_its_indices(const Node* node) {
  const auto has_one = [](const Body& body) {
    return std::ranges::any_of(body.graph->nodes(), trusts_its_indices);
  };
  return node->is("GroupQueryAttention") || node->is("RoiAlign") ||
         std::ranges::any_of(node->foreign().bodies, has_one);
}

constexpr std::string_view kLengths = "solder lengths ";

}  // namespace

BoundsGuard::BoundsGuard(const Graph& graph, uint64_t seed) {
  const auto has_lengths = [](const Node* node) {
    return node->is("RNN") && node->input(RecurrentInput::lengths);
  };
  const std::vector<Node*> all = graph.nodes();
  if (std::ranges::none_of(all, trusts_its_indices) && std::ranges::none_of(all, has_lengths))
    return;
  Graph probe = graph;
  probe.keep_first_outputs(0);
  for (const Node* node : probe.nodes()) {
    const size_t count = probe.outputs().size();
    if (has_lengths(node))
      probe.add_output(str("{}{}", kLengths, count), node->input(RecurrentInput::lengths));
    if (trusts_its_indices(node) && node->output())
      probe.add_output(str("solder result {}", count), node->output());
  }
  remove_dead_code(probe);
  probe_ = own_runner(probe, make_device("cpu"), seed);
}

std::string BoundsGuard::objection_to(const Tensors& inputs) const {
  if (!probe_) return "";
  Tensors results;
  const std::optional<Failure> failure = failure_of([&] { results = probe_->step(0, inputs); });
  if (failure && failure->reason.find("out of range") != std::string::npos) return failure->reason;
  for (const auto& [name, lengths] : results) {
    for (int64_t i = 0; name.starts_with(kLengths) && i < lengths.size(); ++i) {
      if (lengths.at(i) == 0) return "ONNX Runtime's RNN cannot take a sequence of length 0";
    }
  }
  return "";
}

}  // namespace solder
