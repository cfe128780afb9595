// What a graph does with an input, which tells what values suit it.
#include "input_uses.h"

#include <algorithm>
#include <set>
#include <unordered_set>

#include "solder/ir/op.h"
#include "solder/ir/op_attributes.h"

namespace solder {
namespace {

bool only_moves(Use use) {
  return use.index == 0 && (use.node->def()->moves_data || use.node->op().starts_with("Cast"));
}

bool can_prepare_a_mask(const Node& node) {
  static const std::set<std::string_view> kOps = {
      "Add", "And", "Concat", "Equal", "FusedElementwise", "Greater", "Less", "Max", "Min", "Mul",
      "Not", "Or",  "Sub",    "Where"};
  return kOps.contains(node.op());
}

bool is_mask_operand(Use use) {
  constexpr size_t kAfterValues = 3;
  return use.node->op().ends_with("Attention") && use.index >= kAfterValues;
}

}  // namespace

std::optional<int64_t> index_limit(const Value& input) {
  std::optional<int64_t> limit;
  std::vector<const Value*> pending{&input};
  std::unordered_set<const Value*> seen;
  while (!pending.empty()) {
    const Value* value = pending.back();
    pending.pop_back();
    if (!value || !seen.insert(value).second) continue;
    for (const auto& [node, slot] : value->uses()) {
      if (!node || !node->def()) continue;
      const bool is_loss = node->is("SoftmaxCrossEntropyLoss");
      if (only_moves({node, slot})) {
        pending.insert(pending.end(), node->outputs().begin(), node->outputs().end());
      } else if (slot == 1 && (is_loss || node->is("Gather") || node->is("GatherElements")) &&
                 node->input(0)->type().shape) {
        const Dim& rows =
            node->input(0)->type().dim(is_loss ? 1 : node->attributes().as<attr::Axis>().axis);
        const int64_t size = rows.is_static() ? rows.value() : 1;
        limit = std::min(limit.value_or(size), size);
      } else if (slot == 2 && node->is("RoiAlign")) {
        limit = 1;
      }
    }
  }
  return limit;
}

bool is_divisor(const Value& input) {
  return std::ranges::any_of(
      input.uses(), [](Use use) { return use.node && use.node->is("Div") && use.index == 1; });
}

std::optional<Mask> mask_of(const Value& input) {
  enum class Stage : uint8_t { as_given, added, recoded };
  std::optional<Mask> mask;
  double code = 0;
  std::set<std::pair<const Value*, Stage>> seen;
  for (std::vector pending{std::pair(&input, Stage::as_given)}; !pending.empty();) {
    const auto [value, stage] = pending.back();
    pending.pop_back();
    if (!value || !seen.emplace(value, stage).second) continue;
    for (const Use& use : value->uses()) {
      const Node* node = use.node;
      if (node && (node->is("Shape") || (node->def() && node->def()->forward))) continue;
      if (node && (is_mask_operand(use) || (node->is("Softmax") && stage != Stage::as_given))) {
        const bool is_added = is_float(input.dtype()) && stage != Stage::recoded;
        mask = {is_added && (!mask || mask->is_added)};
      } else if (node && node->def() && (only_moves(use) || can_prepare_a_mask(*node))) {
        if (node->is("Equal") && stage == Stage::as_given)
          code = node->input(1 - use.index)->scalar().value_or(code);
        const Stage next = only_moves(use)                              ? stage
                           : node->is("Add") && stage != Stage::recoded ? Stage::added
                                                                        : Stage::recoded;
        for (const Value* output : node->outputs()) pending.emplace_back(output, next);
      } else if (is_float(input.dtype())) {
        return std::nullopt;
      }
    }
  }
  if (mask) mask->hiding_code = code;
  return mask;
}

}  // namespace solder
