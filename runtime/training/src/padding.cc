#include "padding.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <set>
#include <unordered_set>

#include "solder/ir/op.h"
#include "solder/ir/op_attributes.h"

namespace solder {
namespace {

/// What a model does with an input's elements, wherever it moves them.
struct Reading {
  std::set<std::optional<int64_t>> ignored;  ///< By each cross-entropy that has them as labels.
  std::set<double> special;                  ///< The numbers that it compares them with.
  bool looks_up = false;
};

bool passes_on(const Node& node, size_t slot) {
  if (node.is("Concat")) return true;
  if (node.is("Where")) return slot > 0;
  if (node.is("ScatterND") || node.is("ScatterElements")) return slot != 1;
  constexpr std::array kMoves = {"Cast", "CastLike", "Expand", "Gather",   "Identity",
                                 "Pad",  "Slice",    "Split",  "Transpose"};
  return slot == 0 && ((node.def() && node.def()->is_view) ||
                       std::ranges::any_of(kMoves, [&](const char* op) { return node.is(op); }));
}

/// The one number that `value` holds, behind any casts.
std::optional<double> number_in(const Value* value) {
  const Node* node = value->producer();
  return node && (node->is("Cast") || node->is("CastLike")) ? number_in(node->input(0))
                                                            : value->scalar();
}

Reading reading_of(const Value& input) {
  Reading reading;
  std::unordered_set<const Value*> seen;
  for (std::vector pending{&input}; !pending.empty();) {
    const Value* value = pending.back();
    pending.pop_back();
    if (!value || !seen.insert(value).second) continue;
    for (const auto& [node, slot] : value->uses()) {
      if (!node) continue;
      if (passes_on(*node, slot)) {
        pending.insert(pending.end(), node->outputs().begin(), node->outputs().end());
      } else if (node->is("SoftmaxCrossEntropyLoss") || node->is("NegativeLogLikelihoodLoss")) {
        if (slot == 1)
          reading.ignored.insert(node->attributes().as<attr::CrossEntropy>().ignore_index);
      } else if (node->is("Equal")) {
        if (const auto number = number_in(node->input(1 - slot))) reading.special.insert(*number);
      } else {
        reading.looks_up |= node->is("Gather");
      }
    }
  }
  return reading;
}

bool holds(const Tensor& elements, auto is_wanted) {
  return std::ranges::any_of(std::views::iota(int64_t{0}, elements.size()),
                             [&](int64_t i) { return is_wanted(elements.at(i)); });
}

[[noreturn]] void ask_for_padding(const Value& input, const std::string& why) {
  fail("nothing tells what to pad {} with: {}; give --pad {}=VALUE", input, why, input.name());
}

double padding_of_mask(const Value& input, const Tensor& elements) {
  if (holds(elements, [](double x) { return x < 0; }))
    ask_for_padding(input, "it seems to be added to scores");
  if (holds(elements, [](double x) { return x != 0; })) return 0;
  // As in PyTorch's `key_padding_mask`.
  if (input.name().find("pad") != std::string::npos && !is_float(input.dtype())) return 1;
  ask_for_padding(input, "it is 0 at each real place");
}

/// A model knows its padding id by comparing with it, and no example holds that id.
double padding_of_ids(const Value& input, const Tensor& elements, const Reading& reading,
                      bool is_masked, const Tensor* others) {
  std::vector<double> absent;
  for (const double id : reading.special) {
    if (id >= 0 && !holds(elements, [&](double x) { return x == id; })) absent.push_back(id);
  }
  if (absent.size() == 1 && !(others && holds(*others, [&](double x) { return x == absent[0]; })))
    return absent[0];
  if (!absent.empty() || reading.special.contains(0))
    ask_for_padding(input, "the model treats some of its values apart");
  if (!is_masked) ask_for_padding(input, "no mask hides the padding");
  return 0;
}

}  // namespace

bool is_mask(std::string_view input_name) { return input_name.find("mask") != std::string::npos; }

double padding_for(const Value& input, const Tensor& elements, bool is_masked,
                   const Tensor* others) {
  const Reading reading = reading_of(input);
  if (!reading.ignored.empty()) {
    const std::optional<int64_t> ignored = *reading.ignored.begin();
    if (!ignored || reading.ignored.size() > 1)
      ask_for_padding(input, "the loss has no one label that it ignores");
    if (reading.looks_up && *ignored < 0)
      ask_for_padding(input, "it is both the ids and the labels, so padding would count");
    return static_cast<double>(*ignored);
  }
  if (is_mask(input.name())) return padding_of_mask(input, elements);
  if (reading.looks_up) return padding_of_ids(input, elements, reading, is_masked, others);
  const bool is_target = std::ranges::any_of(std::array{"label", "target"}, [&](const char* word) {
    return input.name().find(word) != std::string::npos;
  });
  if (is_target) ask_for_padding(input, "it may count in the loss");
  if (!is_masked) ask_for_padding(input, "no mask hides the padding");
  return 0;
}

}  // namespace solder
