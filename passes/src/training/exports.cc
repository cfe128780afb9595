// What exporters do to a model's weights.
#include <algorithm>

#include "solder/ir/io.h"
#include "solder/ir/state.h"
#include "training/findings.h"
#include "training/weights.h"

namespace solder {
namespace passes {
namespace {

constexpr const char* kLostRecordsKey = "solder.lost_records";

bool is_from_pytorch(const Graph& graph) { return producer_of(graph) == "pytorch"; }

/// An exporter stores a language model's head as a transposed copy of its embedding.
void find_transposed_copies(const Graph& graph, Findings& findings) {
  Values matrices = graph.sources();
  std::erase_if(matrices, [](const Value* x) {
    return !may_be_weight(*x) || x->stored()->sizes().size() != 2;
  });
  for (Value* copy : matrices) {
    if (!is_anonymous(*copy) || !copy->constant() ||
        std::ranges::count(findings.ties, copy, &TiedWeight::copy) > 0)
      continue;
    const auto weight = std::ranges::find_if(matrices, [&](const Value* x) {
      // Equal bytes would be chance, as between matrices of zeros.
      return !is_anonymous(*x) && is_transpose_of(*copy->stored(), *x->stored()) &&
             copy->stored()->bytes() != x->stored()->bytes();
    });
    if (weight != matrices.end()) findings.ties.push_back({*weight, copy});
  }
}

/// Of those that no record speaks for.
void find_statistics_and_masks(const Graph& graph, Findings& findings) {
  for (Value* value : graph.sources()) {
    if (!may_be_weight(*value) || findings.parameters.contains(value) ||
        findings.constants.contains(value))
      continue;
    const bool is_statistic = is_read_as_statistic(*value);
    if (!is_statistic && !hides_scores(*value)) continue;
    if (is_statistic || variety_of(*value->stored(), 3) < 3) {
      findings.constants.insert(value);
      continue;
    }
    findings.obstacles.push_back(
        {.values = {value},
         .message = str("{} hides some scores as a mask does, but has other values too; --freeze "
                        "it, or train it with --params '*'",
                        *value),
         .remedy = Obstacle::Remedy::choosing});
  }
}

void find_solders_changes(const Graph& graph, Findings& findings) {
  constexpr const char* kAdvice = "train the model from before it was optimized";
  Values weights = graph.sources();
  std::erase_if(weights, [](const Value* x) { return !may_be_weight(*x); });
  for (Value* weight : weights) {
    // Older files have only the name that the writer gave it.
    if (stem_of(weight->name()) == "constant" && weight->type().rank() > 2 &&
        !is_folded_by_solder(*weight) &&
        (reader_of(*weight, "Conv") || reader_of(*weight, "FusedConvolution"))) {
      findings.obstacles.push_back(
          {.values = {weight},
           .message = str("{} seems to have a batch norm folded into it; {}", *weight, kAdvice)});
    }
    if (!is_computed_by_solder(*weight)) continue;
    findings.obstacles.push_back(
        {.values = {weight},
         .message = str("Solder computed {} from {}, and it would not train as those do; {}",
                        *weight, join(folded_from(*weight)), kAdvice)});
  }
  if (const std::string name = metadata_of(graph, kLostRecordsKey); !name.empty()) {
    findings.obstacles.push_back(
        {.values = weights,
         .message = str("optimizing has lost what it takes to train '{}' as PyTorch does; {}", name,
                        kAdvice)});
  }
}

/// Both exporters leave attention's dropout without the operand that turns it on.
void find_idle_dropouts(const Graph& graph, Findings& findings) {
  for (Node* node : graph.nodes()) {
    if (!node->is("Dropout") || !node->input(1) || node->input(2) ||
        !is_attention_weights(*node->input(0)))
      continue;
    if (const double ratio = node->input(1)->scalar().value_or(0); ratio > 0)
      findings.dropouts.push_back({{node, 0}, ratio});
  }
}

/// A tensor that could not be trained rightly without the records. Empty if there is none.
std::string first_in_need(const Findings& found) {
  const auto read_by = [](const Use& use) { return use.node->input(use.index)->name(); };
  if (!found.splits.empty()) return read_by(found.splits[0].use);
  if (!found.biases.empty()) return found.biases[0].name;
  if (!found.training_norms.empty()) return read_by({found.training_norms[0], 1});
  if (!found.dropouts.empty()) return read_by(found.dropouts[0].reader);
  if (!found.detached.empty()) return read_by(found.detached[0]);
  if (!found.ties.empty()) return found.ties[0].weight->name();
  for (const Obstacle& obstacle : found.obstacles) {
    if (obstacle.remedy == Obstacle::Remedy::padding_row) continue;
    if (!obstacle.values.empty()) return obstacle.values[0]->name();
    return obstacle.lost.empty() ? "the model" : obstacle.lost[0];
  }
  return "";
}

std::string first_of(const Values& all) {
  return all.size() == 1 ? to_string(*all[0]) : str("{} and {} more", *all[0], all.size() - 1);
}

}  // namespace

Findings examine_export(const Graph& graph, bool as_exported) {
  Findings findings;
  const ModuleSignature module(graph);
  if (!as_exported) find_solders_changes(graph, findings);
  examine_dynamo_weights(graph, module, findings);
  if (as_exported) {
    findings.ties.clear();
  } else if (module.is_recorded()) {
    examine_dynamo_calls(graph, module, findings);
    examine_dynamo_arguments(graph, findings);
  }
  if (!as_exported && is_from_pytorch(graph)) find_idle_dropouts(graph, findings);
  find_statistics_and_masks(graph, findings);
  if (as_exported || !module.is_recorded()) find_transposed_copies(graph, findings);
  if (as_exported) {
    findings.obstacles.clear();
  } else if (!module.is_recorded() && is_from_pytorch(graph)) {
    examine_torchscript(graph, findings);
  }
  return findings;
}

bool is_attention_weights(const Value& value) {
  const Node* node = value.producer();
  if (!node || node->is("Softmax")) return node != nullptr;
  if (node->is("Where")) return is_attention_weights(*node->input(2));
  return (node->is("Cast") || node->is("CastLike")) && is_attention_weights(*node->input(0));
}

RecordsAtRisk::RecordsAtRisk(const Graph& before) {
  if (!before.header().state.empty() || !is_from_pytorch(before) ||
      !metadata_of(before, kLostRecordsKey).empty())
    return;
  const Findings found = examine_export(before, false);
  in_need_ = first_in_need(found);
  for (const Value* value : before.sources()) {
    if (may_be_weight(*value) && value->stored()->size() == 1 && !value->uses().empty() &&
        (found.parameters.contains(value) ||
         (!found.constants.contains(value) && !is_anonymous(*value) &&
          !value->name().starts_with('/'))))
      readers_[value->name()] = value->uses().size();
  }
}

void RecordsAtRisk::note_losses(Graph& rewritten) const {
  std::string lost = in_need_;
  for (const auto& [name, readers] : readers_) {
    const Value* weight = rewritten.find(name);
    if (lost.empty() && (!weight || weight->uses().size() < readers)) lost = name;
  }
  if (!lost.empty()) set_metadata(rewritten, kLostRecordsKey, lost);
}

}  // namespace passes

std::vector<TiedWeight> tied_weights(const Graph& graph, bool as_exported) {
  return passes::examine_export(graph, as_exported).ties;
}

std::vector<std::string> export_notes(const Graph& graph,
                                      const std::vector<std::string>& parameters,
                                      bool as_exported) {
  using namespace passes;
  const auto is_trained = [&](const Value* x) {
    return std::ranges::count(parameters, x->name()) > 0;
  };
  const Findings found = examine_export(graph, as_exported);
  std::vector<std::string> notes;
  for (const TiedWeight& tie : found.ties) {
    if (!is_trained(tie.weight)) continue;
    notes.push_back(str("{} is a {}copy of {}, so the two train as one", *tie.copy,
                        tie.is_transposed ? "transposed " : "", *tie.weight));
  }
  Values left;
  Values renamed;
  for (Value* x : graph.sources()) {
    if (!may_be_weight(*x) || x->stored()->sizes().empty()) continue;
    if (found.constants.contains(x) && !is_trained(x)) {
      if (!is_anonymous(*x)) left.push_back(x);
    } else if (is_anonymous(*x) && std::ranges::count(found.ties, x, &TiedWeight::copy) == 0 &&
               (is_trained(x) || aliases_of(*x).empty())) {
      renamed.push_back(x);  // A glob may have been meant for one that it cannot reach.
    }
  }
  if (!left.empty()) {
    notes.push_back(
        str("some initializers are statistics, masks or buffers ({}): they are not "
            "trained, unless chosen by name",
            first_of(left)));
  }
  if (!renamed.empty()) {
    const std::vector<std::string> aliases = aliases_of(*renamed[0]);
    notes.push_back(str(
        "the exporter renamed weights, and most likely transposed them ({}): {}", first_of(renamed),
        aliases.empty() ? "only those names choose them"
                        : str("globs also know them by names like '{}'", aliases[0])));
  }
  return notes;
}

}  // namespace solder
