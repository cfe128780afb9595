#include "lowering.h"

#include <algorithm>
#include <unordered_set>

#include "inliner.h"
#include "solder/ir/limits.h"
#include "solder/ir/op_geometry.h"
#include "solder/kernels/widening.h"
#include "solder/passes/folding.h"

namespace solder {

Lowered::Lowered(const Graph& source, const std::vector<Argument>& arguments, Device& device,
                 const Settings& settings)
    : device_(device), settings_(settings), graph_(source.registry()) {
  for (const auto& [type, value] : arguments) {
    inputs_.push_back(value ? graph_.add_literal(*value) : graph_.add_input("", type));
  }
  Builder builder(graph_, [this](Builder& b, const Node& node) { return lower(b, node); });
  Items results;
  for (Value* input : inputs_) results.push_back({builder(input)});
  try {
    results = inline_flat(builder, source, results, settings.most_trips);
  } catch (const ValueNeeded& needed) {
    ask_for_inputs_of(needed.value);
  }
  for (const Item& item : results) {
    Value* result = item.as_tensor().value();
    outputs_.push_back(storage_of(result)->origin() == Origin::input ? copy_of(result) : result);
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
  for (const size_t slot : node.def()->static_inputs) {
    if (node.input(slot)) known_value(builder(node.input(slot)));
  }
  for (const Value* output : node.outputs()) {
    if (!output || output->type().is_static()) continue;
    if (node.def()->decompose) return decompose(builder, node);
    if (node.attributes().has(kSettlesSizes))
      fail("a result of type {} is not supported", output->type());
    NodeSpec settled = node.spec();
    settled.attributes.set(kSettlesSizes, 1);
    return builder.add(std::move(settled));
  }
  if (std::ranges::all_of(node.inputs(), [](const Value* x) { return !x || x->constant(); })) {
    for (const Value* y : node.outputs())
      folded_bytes_ += y ? byte_size(y->dtype(), y->type().sizes()) : 0;
    if (folded_bytes_ > limits::memory() / 2)
      fail("its constants take {} bytes, which is more than half of the memory", folded_bytes_);
  }
  if (std::optional<Exprs> constants = fold_node(builder, node)) return constants;
  if (node.def()->is_view) return std::nullopt;

  if (std::optional<Exprs> others = device_.rewrite(builder, node)) return others;

  auto context = std::make_unique<KernelContext>(node, settings_.shard);
  const auto* own =
      device_.name() == "cpu" ? graph_.registry().find<CpuKernel>(node.op()) : nullptr;
  Kernel kernel = own ? own->make(*context) : Kernel();
  if (own && !kernel) context->reset();
  if (settings_.collective && node.is("AllReduce"))
    kernel = settings_.collective->all_reduce(device_, *context);
  if (!kernel) kernel = device_.compile(*context);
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

void Lowered::ask_for_inputs_of(const Value* value) const {
  std::unordered_set<const Value*> sources;
  for (std::vector<const Value*> pending{value}; !pending.empty();) {
    const Value* next = pending.back();
    pending.pop_back();
    if (next && sources.insert(next).second && next->producer())
      pending.insert(pending.end(), next->producer()->inputs().begin(),
                     next->producer()->inputs().end());
  }
  InputsNeeded needed;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (sources.contains(inputs_[i]) && !inputs_[i]->constant()) needed.indices.push_back(i);
  }
  if (needed.indices.empty())
    fail("a shape or a branch that depends on {} is not supported", *value);
  throw InputsNeeded(std::move(needed));
}

}  // namespace solder
