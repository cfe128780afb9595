#include "solder/runtime/executor.h"

#include <algorithm>
#include <list>

#include "bound_step.h"
#include "inputs.h"
#include "planner.h"
#include "pool.h"
#include "solder/ir/state.h"

namespace solder {
namespace {

Graph to_be_run(Graph graph, const ExecutorOptions& options) {
  remove_dead_code(graph);
  StateTable& table = graph.header().state;
  if (options.carry_state && table.empty()) table = state_by_names(graph);
  return graph;
}

}  // namespace

class Executor::State {
 public:
  State(Graph graph, std::shared_ptr<Device> device, const ExecutorOptions& options)
      : graph_(to_be_run(std::move(graph), options)),
        next_(options.carry_state ? next_outputs(graph_) : decltype(next_)(graph_.inputs().size())),
        device_(std::move(device)),
        pool_(device_, options.initial_pool_bytes, options.memory_limit_bytes),
        collective_(options.collective),
        planner_(graph_, {.device = *device_,
                          .registry = graph_.registry(),
                          .most_trips = options.most_trips,
                          .collective = collective_.get(),
                          .skipped = options.skipped,
                          .next_outputs = next_}),
        before_update_(options.before_update),
        inputs_(graph_.inputs().size()) {
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (next_[i]) carried_[graph_.inputs()[i]->name()] = i;
    }
    const RandomState random{options.seed, options.first_step};
    random_ = device_->allocate(sizeof random);
    device_->upload(random_.get(), &random, sizeof random);
  }

  void set_inputs(const Tensors& given, const Tensors& lent) {
    Tensors all = given;
    all.insert(lent.begin(), lent.end());
    check_inputs(graph_, all);
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const Value& input = *graph_.inputs()[i];
      if (!input.stored() && !all.contains(input.name()))
        fail("input {} ({}) was not given", input, input.type());
      if (next_[i] && lent.contains(input.name()))
        fail("input {} is carried state, so it cannot be lent", input);
    }
    has_run_ = false;
    std::vector<void*> places(inputs_.size());
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const auto tensor = all.find(graph_.inputs()[i]->name());
      Input& input = inputs_[i];
      if (tensor != all.end()) {
        if (lent.contains(tensor->first)) {
          places[i] = borrow(input, tensor->second);
        } else {
          upload(input, tensor->second);
        }
        input.can_stay = next_[i].has_value();
      } else if (!input.can_stay) {
        upload(input, *graph_.inputs()[i]->stored());
        input.can_stay = true;
      }
    }
    find_plan();
    std::exchange(plan_, nullptr)->record(places);
    plan_ = kept_.front().plan.get();
  }

  void set_state(std::string_view name, const Tensor& tensor) {
    const size_t index = index_of_state(name);
    const Value& state = *graph_.inputs()[index];
    if (contradict(state.type(), Type::of(tensor)))
      fail("{} is {}, not {}", state, state.type(), Type::of(tensor));
    upload(inputs_[index], tensor);
    inputs_[index].can_stay = true;
    has_run_ = false;
  }

  Tensor state_in_place(std::string_view name) {
    const size_t index = index_of_state(name);
    const Input& input = inputs_[index];
    if (!input.can_stay) set_state(name, *graph_.inputs()[index]->stored());
    const Type& type = input.argument.type;
    return {type.dtype, type.sizes(), std::static_pointer_cast<char>(input.memory),
            byte_size(type.dtype, type.sizes())};
  }

  void set_shard(Shard shard) {
    if (std::exchange(shard_, shard) != shard) plan_ = nullptr;
  }

  /// Idle plans give way if the pool is short.
  Memory allocate(size_t bytes) {
    try {
      return pool_.allocate(bytes);
    } catch (const Pool::Exhausted&) {
      drop_plans();
      return pool_.allocate(bytes);
    }
  }

  template <class Run>
  void step(Run run) {
    has_run_ = false;
    const bool follows_itself = std::exchange(last_run_, nullptr) == &plan();
    run(plan(), follows_itself ? BoundStep::Start::warm : BoundStep::Start::cold);
    device_->synchronize();
    last_run_ = plan_;
    has_run_ = true;
  }

  size_t index_of(std::string_view output) const {
    const auto index = graph_.output_index(output);
    if (!index) fail("the model has no output '{}'", output);
    if (!has_run_) fail("there are no outputs until a step has run");
    return *index;
  }

  BoundStep& plan() const {
    if (!plan_) fail("the inputs have not been set");
    return *plan_;
  }
  const Graph& graph() const { return graph_; }
  bool has_run() const { return has_run_; }

 private:
  struct Input {
    Argument argument;
    Memory memory;  // Null if it is lent.
    void* address = nullptr;
    bool decides_plan = false;
    bool can_stay = false;  // It holds its default, or carried state.
  };

  struct Kept {
    std::vector<Input> inputs;
    Shard shard;
    std::unique_ptr<BoundStep> plan;
  };

  size_t index_of_state(std::string_view name) const {
    const auto found = carried_.find(name);
    if (found == carried_.end()) fail("'{}' is no carried state", name);
    return found->second;
  }

  void drop_plans() {
    kept_.clear();
    plan_ = nullptr;
    has_run_ = false;
  }

  void* borrow(Input& input, Tensor& tensor) {
    const Type type{tensor.dtype(), to_shape(tensor.sizes())};
    // If its value decides the plan, that must be read again.
    if (input.memory || input.decides_plan || !provably_same(type, input.argument.type))
      plan_ = nullptr;
    input.memory = nullptr;
    input.argument = {type};
    return input.address = tensor.mutable_data();
  }

  void upload(Input& input, const Tensor& tensor) {
    const Type type{tensor.dtype(), to_shape(tensor.sizes())};
    if (!input.memory || !provably_same(type, input.argument.type)) {
      plan_ = nullptr;
      const size_t index = &input - inputs_.data();
      const auto earlier = std::ranges::find_if(kept_, [&](const Kept& kept) {
        return kept.inputs[index].memory && provably_same(kept.inputs[index].argument.type, type);
      });
      input.memory =
          earlier != kept_.end() ? earlier->inputs[index].memory : allocate(tensor.byte_size());
      input.address = input.memory.get();
      input.argument = {type};
    } else if (input.argument.value && input.argument.value != tensor) {
      plan_ = nullptr;
      input.argument.value.reset();
    }
    if (next_[&input - inputs_.data()]) last_run_ = nullptr;
    device_->upload(input.memory.get(), tensor.data(), tensor.byte_size());
  }

  void find_plan() {
    const auto same = [](const Input& a, const Input& b) {
      return a.memory == b.memory && a.argument == b.argument;
    };
    while (!plan_) {
      for (Input& input : inputs_) {
        auto& [type, value] = input.argument;
        if (!input.decides_plan || value) continue;
        value.emplace(type.dtype, type.sizes());
        device_->download(value->mutable_data(), input.address, value->byte_size());
      }
      const auto found = std::ranges::find_if(kept_, [&](const Kept& kept) {
        return kept.shard == shard_ && std::ranges::equal(kept.inputs, inputs_, same);
      });
      if (found == kept_.end()) {
        try_to_plan();
      } else {
        kept_.splice(kept_.begin(), kept_, found);
        plan_ = found->plan.get();
      }
    }
  }

  /// Adds a plan, or else learns which inputs' values that takes.
  void try_to_plan() {
    constexpr size_t kMostPlans = 8;
    constexpr size_t kMostIdleBytes = size_t{1} << 29;

    last_run_ = nullptr;
    size_t count = 0;
    size_t bytes = 0;
    std::erase_if(kept_, [&](const Kept& kept) {
      bytes += kept.plan->summary().arena_bytes;
      return ++count >= kMostPlans || bytes > kMostIdleBytes;
    });
    Arguments arguments;
    BoundStep::Memories memories{
        .arena = [this](size_t arena_bytes) { return pool_.allocate(arena_bytes); },
        .constant = [this](const Tensor& tensor) { return device_->constant(tensor); },
        .random = random_.get()};
    for (const Input& input : inputs_) {
      arguments.push_back(input.argument);
      memories.inputs.push_back(input.address);
    }
    try {
      kept_.push_front({inputs_, shard_,
                        std::make_unique<BoundStep>(planner_.plan(arguments, shard_).schedule,
                                                    next_, memories, *device_, before_update_)});
    } catch (const Pool::Exhausted&) {
      if (kept_.empty()) throw;
      drop_plans();
    } catch (const InputsNeeded& needed) {
      for (const size_t index : needed.indices) {
        if (next_[index])
          fail("{} decides a shape or a branch, so its next value cannot be carried over",
               *graph_.inputs()[index]);
        inputs_[index].decides_plan = true;
      }
    }
  }

  Graph graph_;
  std::vector<std::optional<size_t>> next_;  // For each input that is carried, an output.
  std::shared_ptr<Device> device_;
  Pool pool_;
  std::shared_ptr<Collective> collective_;
  Planner planner_;
  Shard shard_;
  std::function<void()> before_update_;
  std::vector<Input> inputs_;
  std::map<std::string, size_t, std::less<>> carried_;
  Memory random_;
  std::list<Kept> kept_;  // The last used first.
  BoundStep* plan_ = nullptr;
  const BoundStep* last_run_ = nullptr;  // The plan that left the state as it is, if one did.
  bool has_run_ = false;
};

Executor::Executor(Graph graph, std::shared_ptr<Device> device, const ExecutorOptions& options)
    : state_(std::make_unique<State>(std::move(graph), std::move(device), options)) {}
Executor::Executor(Executor&&) noexcept = default;
Executor& Executor::operator=(Executor&&) noexcept = default;
Executor::~Executor() = default;

void Executor::set_inputs(const Tensors& inputs, const Tensors& lent) {
  state_->set_inputs(inputs, lent);
}
void Executor::set_state(std::string_view name, const Tensor& tensor) {
  state_->set_state(name, tensor);
}
Tensor Executor::state_in_place(std::string_view name) const {
  return state_->state_in_place(name);
}
void Executor::set_shard(Shard shard) { state_->set_shard(shard); }
Memory Executor::allocate(size_t bytes) { return state_->allocate(bytes); }
void Executor::step() {
  state_->step([](const BoundStep& plan, BoundStep::Start start) { plan.run(start); });
}

std::vector<KernelTime> Executor::profile_step() {
  std::vector<KernelTime> times;
  state_->step(
      [&](const BoundStep& plan, BoundStep::Start start) { times = plan.run_timed(start); });
  return times;
}
const PlanSummary& Executor::plan_summary() const { return state_->plan().summary(); }

bool Executor::has_outputs() const { return state_->has_run(); }

Type Executor::output_type(std::string_view name) const {
  const size_t index = state_->index_of(name);
  return state_->plan().output_type(index);
}

void Executor::read_output(std::string_view name, void* host) const {
  const size_t index = state_->index_of(name);
  state_->plan().download(index, host);
}

Tensor Executor::output(std::string_view name) const {
  const Type type = output_type(name);
  Tensor tensor(type.dtype, type.sizes());
  read_output(name, tensor.mutable_data());
  return tensor;
}

Tensors Executor::outputs() const {
  Tensors tensors;
  for (const Graph::Output& declared : state_->graph().outputs()) {
    if (declared.listed) tensors[declared.name] = output(declared.name);
  }
  return tensors;
}

Tensors Executor::run(const Tensors& inputs) {
  set_inputs(inputs);
  step();
  return outputs();
}

}  // namespace solder
