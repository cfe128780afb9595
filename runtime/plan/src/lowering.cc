#include "lowering.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "inliner.h"
#include "solder/ir/state.h"
#include "solder/passes/folding.h"

namespace solder {
namespace {

Kernel own_kernel(const PlanTarget& target, KernelContext& context) {
  const auto* own = target.device.traits().takes_own_kernels
                        ? target.registry.find<CpuKernel>(context.node().op())
                        : nullptr;
  Kernel kernel = own ? own->make(context) : Kernel();
  if (!kernel) context.reset();
  return kernel;
}

NodeOrigin joint_origin(Origins& origins, std::span<Node* const> nodes) {
  NodeOrigin joint = origins[nodes.front()];
  std::unordered_set<const Node*> known(joint.others.begin(), joint.others.end());
  known.insert({nullptr, joint.node});
  for (const Node* node : nodes.subspan(1)) {
    std::vector<const Node*> sources = origins[node].others;
    sources.insert(sources.begin(), origins[node].node);
    std::ranges::copy_if(sources, std::back_inserter(joint.others),
                         [&](const Node* source) { return known.insert(source).second; });
  }
  return joint;
}

InputsNeeded inputs_behind(const Graph& graph, const Value* value) {
  InputsNeeded needed;
  std::unordered_set<const Value*> sources;
  for (std::vector<const Value*> pending{value}; !pending.empty();) {
    const Value* next = pending.back();
    pending.pop_back();
    if (!next || !sources.insert(next).second || !next->producer()) continue;
    const Node& producer = *next->producer();
    pending.insert(pending.end(), producer.inputs().begin(), producer.inputs().end());
    needed.is_simple &= !is_float(next->dtype()) && is_pure(producer);
    if (!is_pure(producer)) needed.unknowable = to_string(*value);
  }
  for (size_t i = 0; i < graph.inputs().size(); ++i) {
    if (sources.contains(graph.inputs()[i])) needed.indices.push_back(i);
  }
  if (needed.indices.empty()) needed.unknowable = to_string(*value);
  return needed;
}

/// Whether the plan is for a batch that only adds to the gradients. The optimizer, and so the
/// reducing of the gradients, then fall away.
bool is_within_a_step(const Graph& source, const Arguments& assumed) {
  const auto ends = std::ranges::find(source.inputs(), find_state(source, StateRole::ends_step));
  if (ends == source.inputs().end()) return false;
  const std::optional<Tensor>& value = assumed[ends - source.inputs().begin()].value;
  return value && value->at(0) == 0;
}

/// Where the sizes are symbols, they may be all that is missing.
template <class Stage>
void asking_for_inputs(const Lowering& lowering, Stage stage,
                       const Node* const& current = nullptr) {
  try {
    stage();
  } catch (const ValueNeeded& needed) {
    if (lowering.has_symbols()) throw;
    InputsNeeded inputs = inputs_behind(lowering.graph, needed.value);
    inputs.waiting = current;
    throw InputsNeeded(std::move(inputs));
  }
}

}  // namespace

void refuse_unless_inputs_decide(const InputsNeeded& needed) {
  if (!needed.unknowable.empty())
    fail("a shape or a branch that depends on {} is not supported", needed.unknowable);
}

Kernel PlanTarget::kernel_for(KernelContext& context) const {
  const Kernel own = own_kernel(*this, context);
  return own ? own : device.compile(context);
}

bool PlanTarget::has_kernel(const Node& node) const {
  KernelContext context(node);
  try {
    return own_kernel(*this, context) || device.on_paper().compile(context);
  } catch (const Error&) {
    return true;  // Scheduling reports that, and names the node.
  }
}

std::string to_string(const NodeOrigin& origin) {
  if (!origin.node) return "the plan";
  return origin.within.empty() ? to_string(*origin.node)
                               : str("{}: {}", *origin.node, origin.within);
}

Lowering::Lowering(const Graph& source, Arguments assumed, const PlanTarget& target)
    : assumed(std::move(assumed)), graph(source.registry()) {
  for (size_t i = 0; i < source.inputs().size(); ++i)
    graph.add_input(source.inputs()[i]->name(), this->assumed[i].type);
  FoldingBuilder builder(graph);
  Items items;
  for (Value* input : graph.inputs()) {
    const std::optional<Tensor>& value = this->assumed[items.size()].value;
    items.push_back({(*builder)(value ? graph.add_literal(*value) : input)});
  }
  size_t known = 0;
  const Node* current = nullptr;
  const auto turn_to = [&](const Node* next) {
    for (const Node* copy :
         std::span(builder->added()).subspan(std::exchange(known, builder->added().size())))
      origins[copy] = {current, current->def() ? "" : to_string(*copy)};
    current = next;
  };
  asking_for_inputs(
      *this, [&] { items = inline_flat(*builder, source, items, target.most_trips, turn_to); },
      current);
  turn_to(nullptr);
  if (is_within_a_step(source, this->assumed)) {
    for (const StateRow& row : state_rows(source)) {
      if (row.next && waits_for_last_batch(row.role))
        items[*row.next] = {(*builder)(graph.find_source(row.input->name()))};
    }
  }
  for (size_t i = 0; i < items.size(); ++i) {
    // An output that is an input has its name, which the input's value cannot take.
    const Graph::Output& output = source.outputs()[i];
    const bool is_input =
        output.value->origin() == Origin::input && output.value->name() == output.name;
    graph.add_output({.name = output.name,
                      .value = is_input ? graph.find(output.name) : items[i].as_tensor().value(),
                      .listed = output.listed});
  }
  remove_dead_code(graph);
}

std::vector<Pass> passes_for(const Arguments& arguments, const PlanTarget& target,
                             const Origins* origins) {
  DeviceTraits traits = target.device.traits();
  if (traits.takes_own_kernels && target.registry.find<CpuKernel>("FusedAttention"))
    traits.attention = AttentionTiling::none;
  return lowering_passes(
      {.has_kernel = [target](const Node& node) { return target.has_kernel(node); },
       .has_own_kernel =
           [target, takes = traits.takes_own_kernels](const Node& node) {
             return takes && target.registry.find<CpuKernel>(node.op());
           },
       .have_one_source =
           [origins](const Node& a, const Node& b) {
             return origins && origins->at(&a).node == origins->at(&b).node &&
                    origins->at(&a).within == origins->at(&b).within;
           },
       .crosses_nodes = std::ranges::count(target.skipped, kFuseRegions) == 0,
       .regions = traits.regions,
       .takes_halves = traits.takes_halves,
       .channels_last = traits.channels_last,
       .attention = traits.attention,
       .input_types = types_of(arguments),
       .next_outputs = target.next_outputs,
       .processes = target.processes,
       .saves_memory = target.saves_memory});
}

void Lowering::run_passes(const Arguments& arguments, const PlanTarget& target) {
  PassManager manager(passes_for(arguments, target, &origins));
  for (const std::string& name : target.skipped) {
    if (is_lowering_pass(name)) manager.skip(name);
  }
  graph.watch([this](const Change& change) {
    const NodeOrigin origin = joint_origin(origins, change.removed);
    for (const Node* node : change.added) origins[node] = origin;
  });
  asking_for_inputs(*this, [&] { manager.apply(graph); });
  graph.watch({});
}

bool Lowering::has_symbols() const {
  return !std::ranges::all_of(assumed, &Type::is_static, &Argument::type);
}

std::vector<Type> types_of(const Arguments& arguments) {
  std::vector<Type> types;
  for (const Argument& argument : arguments) types.push_back(argument.type);
  return types;
}

std::vector<std::optional<size_t>> next_outputs(const Graph& graph) {
  std::unordered_map<const Value*, std::optional<size_t>> by_input;
  for (const StateRow& row : state_rows(graph)) by_input[row.input] = row.next;
  std::vector<std::optional<size_t>> next;
  for (const Value* input : graph.inputs()) next.push_back(by_input[input]);
  return next;
}

Arguments assumptions_for(const Graph& source, const Arguments& arguments) {
  Arguments assumed = arguments;
  std::map<std::string, Ints> sizes_by_name;
  for (size_t i = 0; i < assumed.size(); ++i) {
    const Type& declared = source.inputs()[i]->type();
    if (assumed[i].value || !assumed[i].type.shape) continue;
    Shape& shape = *assumed[i].type.shape;
    for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
      const int64_t size = shape[axis].value();
      if (size < 2 || (declared.shape && declared.dim(axis).is_static())) continue;
      std::string name = declared.shape ? declared.dim(axis).name() : "";
      if (name.empty()) name = "size";
      Ints& sizes = sizes_by_name[name];
      const size_t place = std::ranges::find(sizes, size) - sizes.begin();
      if (place == sizes.size()) sizes.push_back(size);
      shape[axis] = Dim::named(place == 0 ? name : str("{} ({})", name, place + 1));
    }
  }
  return assumed;
}

}  // namespace solder
