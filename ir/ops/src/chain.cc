// FusedElementwise. See solder/ir/fused_ops.h.
#include <algorithm>
#include <array>
#include <ranges>

#include "common.h"
#include "solder/ir/fused_ops.h"

namespace solder {

bool ChainStep::takes(std::string_view op, size_t inputs) {
  constexpr auto kUnary =
      std::to_array<std::string_view>({"Neg", "Abs", "Sqrt", "Reciprocal", "Exp", "Log", "Tanh",
                                       "Sigmoid", "Erf", "Relu", "Sin", "Cos"});
  constexpr auto kBinary =
      std::to_array<std::string_view>({"Add", "Sub", "Mul", "Div", "Min", "Max"});
  return (inputs == 1 && std::ranges::count(kUnary, op) > 0) ||
         (inputs == 2 && std::ranges::count(kBinary, op) > 0);
}

const OpDef& ChainStep::def() const { return default_registry().at<OpDef>(op); }

std::vector<ChainStep> chain_steps(const Attributes& attributes) {
  std::vector<ChainStep> steps;
  for (const auto text : std::views::split(attributes.text("steps"), ',')) {
    ChainStep& step = steps.emplace_back();
    size_t words = 0;
    for (const auto word : std::views::split(text, ' ')) {
      if (word.size() == 1 && word[0] >= '0' && word[0] <= '9') {
        step.operand = word[0] - '0';
        step.operand_is_left = words == 0;
      } else {
        step.op.assign(word.begin(), word.end());
      }
      ++words;
    }
    if (!ChainStep::takes(step.op, words) || step.is_binary() != (words == 2))
      fail("'{}' is not a step", std::string(text.begin(), text.end()));
  }
  if (steps.empty() || steps.size() > ChainStep::kMostSteps)
    fail("it takes 1 to {} steps", ChainStep::kMostSteps);
  return steps;
}

std::string to_string(const std::vector<ChainStep>& steps) {
  std::vector<std::string> parts;
  for (const ChainStep& step : steps) {
    if (!step.is_binary()) {
      parts.push_back(step.op);
    } else {
      parts.push_back(step.operand_is_left ? str("{} {}", step.operand, step.op)
                                           : str("{} {}", step.op, step.operand));
    }
  }
  return join(parts, ",");
}

namespace ops {
namespace {

Types infer_chain(const Signature& call) {
  Type type{common_dtype(call), call[0].shape};
  if (call.inputs.size() > ChainStep::kMostSteps + 1) fail("it has more inputs than steps");
  for (const ChainStep& step : chain_steps(call.attributes)) {
    if (!step.is_binary()) continue;
    const Type& other = call[step.operand];
    type.shape = type.shape && other.shape ? std::optional(broadcast(type.dims(), other.dims()))
                                           : std::nullopt;
  }
  return {type};
}

Exprs decompose_chain(const Call& c) {
  Expr y = c.x[0];
  for (const ChainStep& step : chain_steps(c.attributes)) {
    Exprs inputs = {y};
    if (step.is_binary())
      inputs.insert(step.operand_is_left ? inputs.begin() : inputs.end(), c.x[step.operand]);
    y = emit(step.op, inputs);
  }
  return {y};
}

}  // namespace

void register_chain(Registry& registry) {
  register_op(registry, {.name = "FusedElementwise",
                         .since = OpDef::kNotStandard,
                         .inputs = {"x..."},
                         .infer = infer_chain,
                         .decompose = decompose_chain,
                         .kind = OpKind::map});
}

}  // namespace ops
}  // namespace solder
