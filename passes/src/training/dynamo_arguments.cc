// Arguments of PyTorch's calls that the dynamo exporter records, but makes no node for.
#include <algorithm>

#include "training/findings.h"

namespace solder::passes {
namespace {

/// Argument `i`, or `absent` if the call has fewer.
double number_at(const TorchCall& call, size_t i, double absent = 0) {
  return i < call.words.size() ? std::strtod(call.words[i].c_str(), nullptr) : absent;
}

// embedding(weight, indices, padding_idx, scale_grad_by_freq)
void read_embedding(Node* lookup, const TorchCall& call, Findings& findings) {
  if (const double row = number_at(call, 2, -1); row >= 0)
    findings.paddings.push_back({lookup, static_cast<int64_t>(row)});
  if (call.words.size() < 4 || call.words[3] != "True") return;
  Value* table = lookup->input(0);
  findings.obstacles.push_back(
      {.values = {table},
       .message = str("{} has scale_grad_by_freq, which Solder lacks; --freeze it", *table)});
}

// scaled_dot_product_attention(query, key, value, mask, dropout_p)
void read_attention(Node* node, const TorchCall& call, Findings& findings) {
  const double ratio = number_at(call, 4);
  if (ratio <= 0) return;
  if (node->is("MatMul") && is_attention_weights(*node->input(0)))
    findings.dropouts.push_back({{node, 0}, ratio});
  if (node->is("Attention")) {
    findings.obstacles.push_back(
        {.message = str("{} has lost its dropout; export with an opset below 23", *node),
         .remedy = Obstacle::Remedy::exporting});
  }
}

}  // namespace

void examine_dynamo_arguments(const Graph& graph, Findings& findings) {
  for (Node* node : graph.nodes()) {
    const std::optional<TorchCall> call = node->def() ? TorchCall::of(*node) : std::nullopt;
    if (!call) continue;
    const std::string& op = call->op;
    // With optimize=False, a detach is still a node.
    if (op == "detach" && node->is("Identity")) findings.detached.push_back({node, 0});
    if (op == "embedding" && node->is("Gather")) read_embedding(node, *call, findings);
    if (op == "scaled_dot_product_attention") read_attention(node, *call, findings);
    // cross_entropy_loss(scores, labels, weight, reduction, ignore_index, label_smoothing)
    if (op == "cross_entropy_loss" && node->is("SoftmaxCrossEntropyLoss") &&
        number_at(*call, 5) > 0)
      findings.smoothings.push_back({node, number_at(*call, 5)});
    if (op.starts_with("clamp") && (node->is("Max") || node->is("Min")) &&
        std::ranges::count(call->tensors, "scalar_tensor_default", stem_of) > 0)
      findings.clamps.push_back(node);
    if ((op == "max" || op == "min") && node->op().starts_with("ReduceM") &&
        call->words.size() > 1 && node->input(0)->type().shape && node->input(0)->type().rank() > 0)
      findings.picks.push_back({node, static_cast<int64_t>(number_at(*call, 1))});
  }
}

}  // namespace solder::passes
