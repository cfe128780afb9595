// Products gain from 16 bits, so they take them. Cheap ops follow their inputs. Everything else,
// such as exponentials, reductions, losses and optimizers, stays in float32.
#include "precision/policy.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "solder/ir/fused_ops.h"
#include "solder/ir/gradient.h"
#include "solder/ir/op.h"

namespace solder::passes {
namespace {

using Names = std::initializer_list<std::string_view>;
const Names kFactors = {"alpha", "beta", "branch_scale", "residual_scale", "scale"};

bool among(Names names, std::string_view op) { return std::ranges::count(names, op) > 0; }
bool is_float32(const Value* value) { return value && value->dtype() == DType::float32; }

/// Its own, or those of its steps. None for an op that Solder only carries.
std::vector<const OpDef*> ops_in(const Node& node) {
  if (!node.is("FusedElementwise")) return std::vector(node.def() ? 1 : 0, node.def());
  std::vector<const OpDef*> ops;
  for (const ChainStep& step : chain_steps(node.attributes())) ops.push_back(&step.def());
  return ops;
}

bool is_embedding(const Node& node) {
  const Value* table = node.input(0);
  return node.is("Gather") && table->origin() == Origin::initializer && table->type().rank() == 2;
}

bool is_square(const Node& node) {
  if (!node.is("FusedElementwise")) return node.is("Mul") && node.input(0) == node.input(1);
  const ChainStep first = chain_steps(node.attributes())[0];
  return first.op == "Mul" && node.input(first.operand) == node.input(0);
}

/// Only its first input may be narrow.
bool has_wide_settings(const Node& node) {
  return node.is("Dropout") || node.is("BatchNormalization");
}

/// Whether a softmax takes `value`, as it is or after up to `steps` cheap maps.
bool are_scores(const Value& value, int steps = 3) {
  return std::ranges::any_of(value.uses(), [&](const Use& use) {
    const Node* reader = use.node;
    if (!reader || !reader->def()) return false;
    const bool is_map = reader->def()->kind == OpKind::map || reader->is("FusedElementwise");
    return reader->is("Softmax") || reader->is("LogSoftmax") ||
           (steps > 0 && is_map && are_scores(*reader->output(), steps - 1));
  });
}

/// Scores may have a mask of any size added to them.
bool is_residual_of_scores(const Node& node, size_t slot) {
  return node.is("FusedLinearResidual") &&
         slot == Block::of(node.op(), node.attributes()).residual && are_scores(*node.output(), 0);
}

/// In 16 bits, a mask such as -10,000 would swallow the other terms of a row that it hides.
bool adds_up_scores(const Node& node, const std::vector<const OpDef*>& ops) {
  const auto adds = [](const OpDef* op) {
    return op->scalar == Scalar::add || op->scalar == Scalar::sub;
  };
  return std::ranges::any_of(ops, adds) && are_scores(*node.output());
}

}  // namespace

bool is_kept_with_twins(const Node& node) {
  return node.is_kept() || std::ranges::any_of(twins_of(node), &Node::is_kept);
}

std::string_view Policy::exemption(const Node& node) const {
  const auto found = exemptions_.find(&node);
  return found == exemptions_.end() ? "" : found->second;
}

Policy::Kind Policy::kind_of_size(double size) const {
  if (std::isfinite(size) && size > largest(half_)) return Kind::huge;
  return size > 0 && size < (half_ == DType::float16 ? 0x1p-14 : 0x1p-126) ? Kind::tiny
                                                                           : Kind::wide;
}

Policy::Kind Policy::kind_of_attributes(const Node& node) const {
  for (const auto& [name, attribute] : node.attributes()) {
    double number = 0;
    if (const auto* factor = std::get_if<float>(&attribute.value); factor && among(kFactors, name))
      number = *factor;
    if (name == "value" && node.is("ConstantOfShape"))
      number = std::get<Tensor>(attribute.value).at(0);
    if (const Kind kind = kind_of_size(std::abs(number)); kind != Kind::wide) return kind;
  }
  return Kind::wide;
}

Policy::Kind Policy::kind_of(const Value* value) {
  const auto [found, is_new] = kinds_.try_emplace(value, Kind::wide);
  const Tensor* tensor = value->stored();
  if (!is_new || !tensor || !is_float32(value)) return found->second;
  // Magnitudes are in the order of their bits, which the compiler compares many at a time.
  constexpr int32_t kInfinity = 0x7f800000;
  int32_t most = 0, most_finite = 0;
  for (const float x : std::span(static_cast<const float*>(tensor->data()), tensor->size())) {
    const int32_t magnitude = std::bit_cast<int32_t>(x) & INT32_MAX;
    most = std::max(most, magnitude);
    most_finite = std::max(most_finite, magnitude < kInfinity ? magnitude : 0);
  }
  if (const Kind kind = kind_of_size(std::bit_cast<float>(most_finite)); kind != Kind::wide)
    return found->second = kind;
  // In 16 bits, a mask's infinities would look like an overflow on every run.
  if (most >= kInfinity) return Kind::wide;
  // A scalar input is a setting, such as a rate or a scale, and may come to be anything.
  return found->second = value->constant() || tensor->size() > 1 ? Kind::stored : Kind::wide;
}

bool Policy::reads(const Node& node, Kind kind) {
  return std::ranges::any_of(node.inputs(), [&](const Value* x) {
    return x && is_float(x->dtype()) && kind_of(x) == kind;
  });
}

Policy::Kind Policy::kind_of_result(const Node& node, const std::vector<const OpDef*>& ops) {
  if (!ops.empty() && ops.back()->precision.is_bounded) return Kind::wide;
  if (reads(node, Kind::huge)) return Kind::huge;
  if (const Kind kind = kind_of_attributes(node); kind != Kind::wide) return kind;
  const bool moves =
      node.def() && (node.def()->moves_data || node.is("Cast") || node.is("Identity"));
  const auto scales = [](const OpDef* op) {
    return op->scalar == Scalar::mul || op->scalar == Scalar::div;
  };
  if (reads(node, Kind::tiny) && (moves || std::ranges::any_of(ops, scales))) return Kind::tiny;
  const bool widens_integers = node.op().starts_with("Cast") &&
                               is_integral(node.input(0)->dtype()) &&
                               bits(node.input(0)->dtype()) > 8;
  if (widens_integers || node.is("Range") || (moves && reads(node, Kind::counts)))
    return Kind::counts;
  if (reads(node, Kind::narrow) || reads(node, Kind::wide)) return Kind::wide;
  const auto is_arithmetic = [](const OpDef* op) { return op->precision.is_arithmetic; };
  if (reads(node, Kind::counts) && node.def() && std::ranges::all_of(ops, is_arithmetic))
    return Kind::counts;
  if (moves && reads(node, Kind::stored)) return Kind::stored;
  return Kind::wide;
}

bool Policy::may_mix_types(const Node& node) const {
  constexpr int kMixedBatchNorm = 15;
  // With bfloat16 the opset is raised.
  return !node.is("BatchNormalization") || opset_ >= kMixedBatchNorm || half_ == DType::bfloat16;
}

Policy::Decision Policy::decide(const Node& node) {
  using Choice = PrecisionClass::Choice;
  const std::vector<const OpDef*> ops = ops_in(node);
  const OpDef* def = node.def();
  const bool is_product = def && (def->precision.choice == Choice::narrow || is_embedding(node));
  const auto is_cheap = [](const OpDef* op) { return op->precision.choice == Choice::follows; };
  const bool follows = def && may_mix_types(node) &&
                       (def->moves_data || (std::ranges::all_of(ops, is_cheap) &&
                                            !is_square(node) && !adds_up_scores(node, ops)));

  Decision decision;
  bool any_narrow = false;
  bool any_wide = false;
  for (size_t i = 0; (is_product || follows) && i < node.inputs().size(); ++i) {
    const Value* x = node.input(i);
    const Kind kind = is_float32(x) ? kind_of(x) : Kind::wide;
    // An attention adds a float32 mask to float32 scores, so any size will do.
    const bool is_mask = node.is("FusedAttention") && i > Attention::v && kind != Kind::narrow;
    const bool is_setting =
        (has_wide_settings(node) && i > 0) || std::ranges::count(def->state_inputs, i) > 0;
    if (!decision.narrowed.emplace_back(is_float32(x) && !is_mask && !is_setting)) continue;
    any_narrow = any_narrow || kind == Kind::narrow;
    any_wide = any_wide || kind == Kind::wide;
    if (kind == Kind::counts)
      decision.reason = str("{} holds integers that {} would round", *x, half_);
    if (kind == Kind::tiny) decision.reason = str("{} could vanish in {}", *x, half_);
    if (kind == Kind::huge || (kind == Kind::wide && is_residual_of_scores(node, i)))
      decision.reason = str("{} could overflow {}", *x, half_);
  }
  if (kind_of_attributes(node) != Kind::wide)
    decision.reason = str("it has a factor that does not fit {}", half_);
  if (!exemption(node).empty()) decision.reason = exemption(node);
  if (decision.reason.empty() && std::ranges::count(decision.narrowed, true) > 0 &&
      (is_product || (any_narrow && !any_wide)))
    return decision;
  const Kind kind = kind_of_result(node, ops);
  for (const Value* y : node.outputs()) {
    if (y && is_float(y->dtype())) kinds_[y] = kind;
  }
  return {{}, is_product ? decision.reason : ""};
}

}  // namespace solder::passes
