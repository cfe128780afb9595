// A plan on paper.
#include "solder/runtime/plan.h"

#include <algorithm>
#include <numeric>
#include <unordered_set>

#include "bound_step.h"
#include "inputs.h"
#include "lacks.h"
#include "planner.h"
#include "solder/ir/state.h"
#include "solder/passes/training.h"

namespace solder {
namespace {

/// The value that an input is given or has by default, or null.
const Tensor* value_of(const Value& input, const PlanOptions& options) {
  const auto given = options.inputs.find(input.name());
  return given == options.inputs.end() ? input.stored() : &given->second;
}

void check_size(const Value& input, const Type& type) {
  try {
    byte_size(type.dtype, type.sizes());
  } catch (const Error& error) {
    fail("input {}: {}", input, error.what());
  }
}

class Sketch {
 public:
  Sketch(Graph graph, Device& device, const PlanOptions& options)
      : source(for_first_rank(std::move(graph), options)),
        planner(source, {.device = device.on_paper(),
                         .registry = source.registry(),
                         .most_trips = limits::kTrips,
                         .processes = options.ranks > 1 ? options.ranks : 0,
                         .skipped = options.skipped,
                         .next_outputs = next_outputs(source),
                         .recomputing = options.recomputing}) {
    const InputSizes sizes =
        choose_sizes(source, options.sizes, options.inputs, AxisSizes().choices);
    for (const Value* input : source.inputs()) {
      const Tensor* value = value_of(*input, options);
      arguments.push_back(
          {{input->dtype(), to_shape(value ? value->sizes() : sizes.at(input->name()))}});
    }
    for (size_t i = 0; i < arguments.size(); ++i)
      check_size(*source.inputs()[i], arguments[i].type);
    while (!result.schedule) try_to_plan(options);
  }

  Graph source;
  Planner planner;
  Arguments arguments;
  Planner::Result result;

 private:
  static Graph for_first_rank(Graph graph, const PlanOptions& options) {
    remove_dead_code(graph);
    if (options.ranks < 1) fail("{} ranks cannot run a graph", options.ranks);
    if (options.ranks > 1 && !find_state(graph, StateRole::share))
      fail("only a data-parallel graph runs on several ranks");
    if (options.ranks > 1 && options.shards_optimizer) shard_optimizer(graph, {0, options.ranks});
    return graph;
  }

  void try_to_plan(const PlanOptions& options) {
    try {
      result = planner.plan(arguments);
    } catch (const Unsupported& first_lack) {
      refuse_with_all_lacks(first_lack, {&source});
    } catch (const InputsNeeded& needed) {
      refuse_unless_inputs_decide(needed);
      for (const size_t index : needed.indices) {
        const Value& input = *source.inputs()[index];
        const Tensor* value = value_of(input, options);
        if (!value) fail("the plan depends on the value of input {}; give it with --inputs", input);
        arguments[index].value = *value;
      }
    }
  }
};

/// They are aligned, a terabyte apart, and never touched.
class MadeUpAddresses {
 public:
  void* next() {
    return reinterpret_cast<void*>(++count_ << 40);  // NOLINT(performance-no-int-to-ptr)
  }

 private:
  uintptr_t count_ = 0;
};

void count_inputs(const Sketch& sketch, StepPlan& plan) {
  const StateTable& table = sketch.source.header().state;
  for (size_t i = 0; i < sketch.arguments.size(); ++i) {
    const Value& input = *sketch.source.inputs()[i];
    const Type& type = sketch.arguments[i].type;
    const size_t bytes = byte_size(type.dtype, type.sizes());
    const auto entry = table.find(input.name());
    if (!input.stored()) {
      plan.inputs.emplace_back(input.name(), type);
      plan.input_bytes += bytes;
    } else if (entry != table.end() && entry->second.role != StateRole::parameter) {
      plan.state_bytes += bytes;
    } else {
      plan.weight_bytes += bytes;
    }
  }
}

}  // namespace

double StepPlan::estimated_seconds() const {
  double end = 0;
  for (const PlannedLaunch& launch : launches) end = std::max(end, launch.start + launch.seconds);
  return end;
}

double StepPlan::collective_seconds() const {
  double seconds = 0;
  for (const PlannedLaunch& planned : launches)
    seconds += planned.launch.kind == Launch::Kind::collective ? planned.seconds : 0;
  return seconds;
}

double StepPlan::overlapped_seconds() const {
  const double one_by_one = std::transform_reduce(
      launches.begin(), launches.end(), 0.0, std::plus(), std::mem_fn(&PlannedLaunch::seconds));
  return std::ranges::count(launches, 1, &PlannedLaunch::stream) == 0
             ? 0
             : std::max(0.0, one_by_one - estimated_seconds());
}

std::string to_string(const StepPlan& plan) {
  std::string text = to_string(plan.lowered);
  std::unordered_set<std::string_view> printed;
  for (size_t i = 0; i < plan.launches.size(); ++i) {
    const std::shared_ptr<const std::string>& source = plan.launches[i].launch.source;
    if (source && printed.insert(*source).second)
      text += str("\n// The kernel of launch {}\n{}", i, *source);
  }
  return text;
}

StepPlan plan_step(const Graph& graph, Device& device, const PlanOptions& options) {
  Sketch sketch(graph, device, options);
  MadeUpAddresses addresses;
  const auto made_up = [&](const auto&) { return Memory(Memory(), addresses.next()); };
  std::vector<void*> inputs(sketch.arguments.size());
  std::ranges::generate(inputs, [&] { return addresses.next(); });
  const BoundStep step(std::move(sketch.result.schedule),
                       {.arena = made_up,
                        .constant = made_up,
                        .inputs = std::move(inputs),
                        .random = addresses.next()},
                       device.on_paper());
  StepPlan plan{.launches = step.launches(),
                .weight_bytes = step.constant_bytes(),
                .arena_bytes = step.summary().arena_bytes,
                .workspace_bytes = device.workspace_bytes() + sizeof(RandomState),
                .lowered = sketch.result.lowering->graph};
  count_inputs(sketch, plan);
  return plan;
}

LoweringTask lowering_of(const Graph& graph, Device& device, const PlanOptions& options) {
  const Sketch sketch(graph, device, options);
  Lowering legal(sketch.source, sketch.result.lowering->assumed, sketch.planner.target());
  legal.graph.header().state = graph.header().state;
  for (size_t i = 0; i < graph.inputs().size(); ++i) {
    if (const Tensor* stored = graph.inputs()[i]->stored())
      legal.graph.store(legal.graph.inputs()[i], *stored);
  }
  return {std::move(legal.graph), passes_for(sketch.arguments, sketch.planner.target())};
}

}  // namespace solder
