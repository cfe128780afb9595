// What exporters do to a model's weights.
#include "training/exports.h"

#include <algorithm>

#include "solder/ir/text.h"
#include "solder/passes/training.h"

namespace solder {
namespace {

bool is_anonymous(const Value& weight) {
  const std::string& name = weight.name();
  return name.starts_with("onnx::") || name.starts_with("val_") ||
         name.find_first_not_of("0123456789") == std::string::npos;
}

/// Empty if its first reader has no path for a name.
std::string alias_of(const Value& weight) {
  if (weight.uses().empty() || !weight.uses()[0].node) return "";
  const auto [node, slot] = weight.uses()[0];
  if (!node->name().starts_with('/')) return "";
  std::string alias = node->name().substr(1, node->name().rfind('/'));
  std::ranges::replace(alias, '/', '.');
  return alias + (slot == 2 ? "bias" : "weight");
}

bool is_read_by(const Value& weight, std::string_view op) {
  return std::ranges::any_of(weight.uses(),
                             [&](const Use& use) { return use.node && use.node->is(op); });
}

}  // namespace

bool passes::is_known_as(const Value& weight, const std::string& glob) {
  const std::string alias = is_anonymous(weight) ? alias_of(weight) : "";
  return matches_glob(glob, weight.name()) || (!alias.empty() && matches_glob(glob, alias));
}

std::vector<std::string> export_notes(const Graph& graph,
                                      const std::vector<std::string>& parameters) {
  Values renamed;
  Values folded;
  Values merged;
  bool any_is_narrow = false;
  for (Value* weight : graph.sources()) {
    if (std::ranges::count(parameters, weight->name()) == 0) continue;
    if (is_anonymous(*weight)) (is_read_by(*weight, "Conv") ? folded : renamed).push_back(weight);
    if (is_read_by(*weight, "Identity")) merged.push_back(weight);
    any_is_narrow = any_is_narrow || is_half(weight->dtype());
  }
  std::vector<std::string> notes;
  const auto which = [](const Values& all) {
    return all.size() == 1 ? to_string(*all[0]) : str("{} and {} more", *all[0], all.size() - 1);
  };
  if (!renamed.empty()) {
    const std::string alias = alias_of(*renamed[0]);
    notes.push_back(str(
        "the exporter renamed weights, and most likely transposed them ({}): they train as usual, "
        "and {}",
        which(renamed),
        alias.empty() ? "only those names choose them"
                      : str("globs also know them by names like '{}'", alias)));
  }
  if (!folded.empty()) {
    notes.push_back(str(
        "the exporter seems to have folded batch norms into convolutions ({}): each pair trains as "
        "one layer, with fixed statistics",
        which(folded)));
  }
  if (!merged.empty()) {
    notes.push_back(
        str("the exporter merged weights that were equal ({}): each trains as one, tied; export "
            "in training mode to keep them apart",
            which(merged)));
  }
  if (any_is_narrow)
    notes.emplace_back(
        "16-bit parameters lose small updates; train the float32 model with --precision");
  return notes;
}

}  // namespace solder
