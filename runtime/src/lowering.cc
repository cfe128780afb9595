#include "lowering.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "solder/ir/op.h"
#include "solder/passes/folding.h"

namespace solder {
namespace {

bool should_widen(const Node& node) {
  return !node.def()->moves_data && !node.op().starts_with("Cast") &&
         std::ranges::any_of(node.inputs(),
                             [](const Value* x) { return x && is_half(x->dtype()); });
}

Exprs in_float32(Builder& builder, const Node& node) {
  NodeSpec spec = node.spec();
  for (Value*& input : spec.inputs) {
    if (input && is_half(input->dtype())) input = cast(builder(input), DType::float32).value();
  }
  Exprs results = builder.add(std::move(spec));
  for (const Value* output : node.outputs()) {
    if (output) results[output->slot()] = cast(results[output->slot()], output->dtype());
  }
  return results;
}

}  // namespace

Lowered::Lowered(const Graph& source, const std::vector<Argument>& arguments, Device& device)
    : device_(device), graph_(source.registry()) {
  for (const auto& [type, value] : arguments) {
    inputs_.push_back(value ? graph_.add_literal(*value) : graph_.add_input("", type));
  }
  Builder builder(graph_, [this](Builder& b, const Node& node) { return lower(b, node); });
  for (const Expr& result : builder.inline_graph(source, builder(inputs_))) {
    const bool is_input = storage_of(result.value())->origin() == Origin::input;
    outputs_.push_back(is_input ? copy_of(result.value()) : result.value());
  }
  const Expr random = builder(random_ = graph_.add_input("", {DType::int64, Shape{2}}));
  next_random_ = (random + random.ints({0, 1})).value();
}

const Value* Lowered::storage_of(const Value* value) {
  while (value->producer() && value->producer()->def()->is_view) {
    value = value->producer()->input(0);
  }
  return value;
}

std::optional<Exprs> Lowered::lower(Builder& builder, const Node& node) {
  if (!origin_.empty()) return choose_implementation(builder, node);
  origin_ = to_string(node);
  try {
    std::optional<Exprs> results = choose_implementation(builder, node);
    origin_.clear();
    return results;
  } catch (const DeviceFailure&) {
    throw;
  } catch (const Error& error) {
    if (std::string_view(error.what()).starts_with(origin_)) throw;
    fail("{}: {}", origin_, error.what());
  }
}

std::optional<Exprs> Lowered::choose_implementation(Builder& builder, const Node& node) {
  for (const Value* output : node.outputs()) {
    if (output && !output->type().is_static())
      fail("its result {} cannot be worked out before the run", output->type());
  }
  if (std::optional<Exprs> constants = fold_node(builder, node)) return constants;
  if (node.def()->is_view) return std::nullopt;

  auto context = std::make_unique<KernelContext>(node);
  Kernel kernel = device_.compile(*context);
  if (!kernel && should_widen(node)) return in_float32(builder, node);
  if (!kernel && node.def()->decompose) return decompose(builder, node);
  if (!kernel) kernel = device_.fall_back(*context);
  if (!kernel)
    fail("{} on {} is not supported on device '{}'", node.op(), node.input(0)->type(),
         device_.name());
  steps_.push_back({std::move(context), std::move(kernel), origin_});
  return std::nullopt;
}

// Carried state may be overwritten before the caller reads the outputs.
Value* Lowered::copy_of(Value* input) {
  const Node* node = graph_.add_node({"Sum", {input}});
  auto context = std::make_unique<KernelContext>(*node);
  Kernel kernel = [&device = device_, from = context->input(0), to = context->output(),
                   bytes = byte_size(input->dtype(), input->type().sizes())] {
    device.copy(to.get(), from.get(), bytes);
  };
  steps_.push_back({std::move(context), std::move(kernel), "the copy of an input"});
  return node->output();
}

Slots inputs_needed_to_plan(const Graph& graph) {
  std::unordered_set<const Value*> needed;
  for (const std::vector<Node*> nodes = graph.nodes();
       const Node* node : std::views::reverse(nodes)) {
    if (!node->def()) continue;
    const bool is_needed = std::ranges::any_of(
        node->outputs(), [&](const Value* y) { return y && needed.contains(y); });
    for (size_t i = 0; i < node->inputs().size(); ++i) {
      const auto listed = [i](const std::vector<size_t>& slots) {
        return std::ranges::count(slots, i) > 0;
      };
      if (listed(node->def()->static_inputs) || (is_needed && !listed(node->def()->type_inputs)))
        needed.insert(node->input(i));
    }
  }
  Slots slots;
  for (const Value* input : graph.inputs()) slots.push_back(needed.contains(input));
  return slots;
}

}  // namespace solder
