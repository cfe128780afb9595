#include "solder/runtime/executor.h"

#include <algorithm>
#include <list>

#include "inputs.h"
#include "plan.h"
#include "solder/passes/training.h"

namespace solder {

class Executor::State {
 public:
  State(Graph graph, std::shared_ptr<Device> device, const ExecutorOptions& options)
      : graph_(std::move(graph)), device_(std::move(device)), inputs_(graph_.inputs().size()) {
    remove_dead_code(graph_);

    std::unordered_map<const Value*, size_t> next;
    if (options.carry_state) {
      for (const auto& [input, output] : state_of(graph_)) next[input] = output;
    }
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (next.contains(graph_.inputs()[i])) inputs_[i].next = next[graph_.inputs()[i]];
    }
    const RandomState random{options.seed};
    random_ = device_->allocate(sizeof random);
    device_->upload(random_.get(), &random, sizeof random);
  }

  void set_inputs(const Tensors& given) {
    check_inputs(graph_, given);
    for (const Value* input : graph_.inputs()) {
      if (!input->stored() && !given.contains(input->name()))
        fail("input {} ({}) was not given", *input, input->type());
    }
    has_run_ = false;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const auto tensor = given.find(graph_.inputs()[i]->name());
      Input& input = inputs_[i];
      if (tensor != given.end()) {
        upload(input, tensor->second);
        input.can_stay = input.next.has_value();
      } else if (!input.can_stay) {
        upload(input, *graph_.inputs()[i]->stored());
        input.can_stay = true;
      }
    }
    find_plan();
  }

  template <class Run>
  void step(Run run) {
    has_run_ = false;
    run(plan());
    device_->synchronize();
    has_run_ = true;
  }

  Tensor output(size_t index) const {
    if (!has_run_) fail("there are no outputs until a step has run");
    return plan().download(index);
  }

  Plan& plan() const {
    if (!plan_) fail("the inputs have not been set");
    return *plan_;
  }
  const Graph& graph() const { return graph_; }

 private:
  struct Input {
    Lowered::Argument argument;
    Memory memory;
    std::optional<size_t> next;
    bool decides_plan = false;
    bool can_stay = false;  // It holds its default, or carried state.
  };

  struct Kept {
    std::vector<Input> inputs;
    std::unique_ptr<Plan> plan;
  };

  void upload(Input& input, const Tensor& tensor) {
    const Type type{tensor.dtype(), to_shape(tensor.sizes())};
    if (!provably_same(type, input.argument.type)) {
      plan_ = nullptr;
      const size_t index = &input - inputs_.data();
      const auto earlier = std::ranges::find_if(kept_, [&](const Kept& kept) {
        return provably_same(kept.inputs[index].argument.type, type);
      });
      input.memory = earlier != kept_.end() ? earlier->inputs[index].memory
                                            : device_->allocate(tensor.byte_size());
      input.argument = {type};
    } else if (input.argument.value && input.argument.value != tensor) {
      plan_ = nullptr;
      input.argument.value.reset();
    }
    device_->upload(input.memory.get(), tensor.data(), tensor.byte_size());
  }

  void find_plan() {
    const auto same = [](const Input& a, const Input& b) {
      return a.memory == b.memory && a.argument.value == b.argument.value;
    };
    while (!plan_) {
      for (Input& input : inputs_) {
        auto& [type, value] = input.argument;
        if (!input.decides_plan || value) continue;
        value.emplace(type.dtype, type.sizes());
        device_->download(value->mutable_data(), input.memory.get(), value->byte_size());
      }
      const auto found = std::ranges::find_if(
          kept_, [&](const Kept& kept) { return std::ranges::equal(kept.inputs, inputs_, same); });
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

    size_t count = 0;
    size_t bytes = 0;
    std::erase_if(kept_, [&](const Kept& kept) {
      bytes += kept.plan->summary().arena_bytes;
      return ++count >= kMostPlans || bytes > kMostIdleBytes;
    });
    std::vector<Lowered::Argument> arguments;
    std::vector<Plan::Port> ports;
    for (const Input& input : inputs_) {
      arguments.push_back(input.argument);
      ports.push_back({input.memory.get(), input.next});
    }
    try {
      kept_.push_front(
          {inputs_, std::make_unique<Plan>(graph_, arguments, ports, random_.get(), *device_)});
    } catch (const Lowered::InputsNeeded& needed) {
      for (const size_t index : needed.indices) inputs_[index].decides_plan = true;
    }
  }

  Graph graph_;
  std::shared_ptr<Device> device_;
  std::vector<Input> inputs_;
  Memory random_;
  std::list<Kept> kept_;  // The last used first.
  Plan* plan_ = nullptr;
  bool has_run_ = false;
};

Executor::Executor(Graph graph, std::shared_ptr<Device> device, const ExecutorOptions& options)
    : state_(std::make_unique<State>(std::move(graph), std::move(device), options)) {}
Executor::Executor(Executor&&) noexcept = default;
Executor& Executor::operator=(Executor&&) noexcept = default;
Executor::~Executor() = default;

void Executor::set_inputs(const Tensors& inputs) { state_->set_inputs(inputs); }
void Executor::step() {
  state_->step([](const Plan& plan) { plan.run(); });
}

std::vector<KernelTime> Executor::profile_step() {
  std::vector<KernelTime> times;
  state_->step([&](Plan& plan) { times = plan.run_timed(); });
  return times;
}
const PlanSummary& Executor::plan_summary() const { return state_->plan().summary(); }

Tensor Executor::output(std::string_view name) const {
  const auto& outputs = state_->graph().outputs();
  const auto found = std::ranges::find(outputs, name, &Graph::Output::name);
  if (found == outputs.end()) fail("the model has no output '{}'", name);
  return state_->output(found - outputs.begin());
}

Tensors Executor::outputs() const {
  const auto& outputs = state_->graph().outputs();
  Tensors tensors;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].listed) tensors[outputs[i].name] = state_->output(i);
  }
  return tensors;
}

Tensors Executor::run(const Tensors& inputs) {
  set_inputs(inputs);
  step();
  return outputs();
}

}  // namespace solder
