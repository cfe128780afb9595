#include "segment.h"

#include <algorithm>

#include "borrowed.h"
#include "inputs.h"
#include "solder/ir/state.h"

namespace solder {

Segment::Segment(Graph graph, std::shared_ptr<Device> device, Pool& pool, Link* link,
                 const ExecutorOptions& options)
    : graph_(std::move(graph)),
      next_(options.carry_state ? next_outputs(graph_) : decltype(next_)(graph_.inputs().size())),
      device_(std::move(device)),
      pool_(pool),
      planner_(graph_, {.device = *device_,
                        .registry = graph_.registry(),
                        .most_trips = options.most_trips,
                        .processes = link ? options.collective->size() : 0,
                        .link = link,
                        .skipped = options.skipped,
                        .next_outputs = next_,
                        .recomputing = options.recomputing}),
      before_update_(options.before_update),
      inputs_(graph_.inputs().size()) {
  // A batch that does not end a step then has a plan of its own, which reduces no gradient.
  const Value* ends_step = link ? find_state(graph_, StateRole::ends_step) : nullptr;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (next_[i]) carried_[graph_.inputs()[i]->name()] = i;
    inputs_[i].decides_plan = graph_.inputs()[i] == ends_step;
  }
  const RandomState random{options.seed, options.first_step};
  random_ = device_->allocate(sizeof random);
  device_->upload(random_.get(), &random, sizeof random);
}

void Segment::set_inputs(const Tensors& given, const Tensors& lent) {
  Tensors all = given;
  all.insert(lent.begin(), lent.end());
  check_inputs(graph_, all);
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const Value& input = *graph_.inputs()[i];
    if (!input.stored() && !all.contains(input.name()))
      fail("input {} ({}) was not given", input, input.type());
  }
  has_run_ = false;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const auto tensor = all.find(graph_.inputs()[i]->name());
    Input& input = inputs_[i];
    if (tensor != all.end()) {
      if (lent.contains(tensor->first)) {
        borrow(input, tensor->second);
      } else {
        upload(input, tensor->second);
      }
      input.can_stay = next_[i] && input.memory;
    } else if (!input.can_stay) {
      upload(input, *graph_.inputs()[i]->stored());
      input.can_stay = true;
    }
  }
}

std::optional<InputsNeeded> Segment::prepare() {
  try {
    find_plan();
  } catch (const InputsNeeded& needed) {
    return needed;
  }
  std::vector<void*> lent;
  for (const Input& input : inputs_) lent.push_back(input.memory ? nullptr : input.address);
  std::exchange(plan_, nullptr)->record(lent);
  plan_ = kept_.front().plan.get();
  return std::nullopt;
}

void Segment::plan_by_values(const InputsNeeded& needed) {
  refuse_unless_inputs_decide(needed);
  for (const size_t index : needed.indices) {
    if (next_[index])
      fail("{} decides a shape or a branch, so its next value cannot be carried over",
           *graph_.inputs()[index]);
    inputs_[index].decides_plan = true;
  }
}

void Segment::step(const std::function<void(const BoundStep&, BoundStep::Start)>& run) {
  has_run_ = false;
  const bool follows_itself = std::exchange(last_run_, nullptr) == &plan();
  run(plan(), follows_itself ? BoundStep::Start::warm : BoundStep::Start::cold);
  device_->synchronize();
  last_run_ = plan_;
  has_run_ = true;
}

void Segment::set_state(std::string_view name, const Tensor& tensor) {
  const size_t index = index_of_state(name);
  const Value& state = *graph_.inputs()[index];
  if (contradict(state.type(), Type::of(tensor)))
    fail("{} is {}, not {}", state, state.type(), Type::of(tensor));
  upload(inputs_[index], tensor);
  inputs_[index].can_stay = true;
  has_run_ = false;
}

void Segment::set_shard(Shard shard) {
  if (std::exchange(shard_, shard) != shard) plan_ = nullptr;
}

Memory Segment::allocate(size_t bytes) {
  try {
    return pool_.allocate(bytes);
  } catch (const Pool::Exhausted&) {
    drop_plans();
    return pool_.allocate(bytes);
  }
}

Tensor Segment::state_in_place(std::string_view name) {
  const size_t index = index_of_state(name);
  if (!inputs_[index].can_stay) set_state(name, *graph_.inputs()[index]->stored());
  return input_in_place(index);
}

Tensor Segment::input_in_place(size_t index) const {
  const Input& input = inputs_[index];
  const Type& type = input.argument.type;
  return view_of(input.address, type.dtype, type.sizes(), input.memory);
}

BoundStep& Segment::plan() const {
  if (!plan_) fail("the inputs have not been set");
  return *plan_;
}

size_t Segment::index_of_state(std::string_view name) const {
  const auto found = carried_.find(name);
  if (found == carried_.end()) fail("'{}' is no carried state", name);
  return found->second;
}

void Segment::drop_plans() {
  kept_.clear();
  plan_ = nullptr;
  has_run_ = false;
}

void Segment::borrow(Input& input, Tensor& tensor) {
  const Type type{tensor.dtype(), to_shape(tensor.sizes())};
  // If its value decides the plan, that must be read again.
  if (input.memory || input.decides_plan || !provably_same(type, input.argument.type))
    plan_ = nullptr;
  if (next_[&input - inputs_.data()]) last_run_ = nullptr;
  input.memory = nullptr;
  input.argument = {type};
  input.address = tensor.mutable_data();
}

void Segment::upload(Input& input, const Tensor& tensor) {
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

void Segment::find_plan() {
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

Memory Segment::arena_of(size_t bytes) {
  if (bytes <= arena_bytes_ && !arena_.expired()) return arena_.lock();
  kept_.clear();
  Memory arena = pool_.allocate(bytes);
  arena_ = arena;
  arena_bytes_ = bytes;
  return arena;
}

void Segment::try_to_plan() {
  constexpr size_t kMostPlans = 8;

  last_run_ = nullptr;
  if (kept_.size() == kMostPlans) kept_.pop_back();
  Arguments arguments;
  BoundStep::Memories memories{
      .arena = [this](size_t arena_bytes) { return arena_of(arena_bytes); },
      .constant = [this](const Tensor& tensor) { return device_->constant(tensor); },
      .random = random_.get()};
  for (const Input& input : inputs_) {
    arguments.push_back(input.argument);
    memories.inputs.push_back(input.address);
  }
  try {
    kept_.push_front(
        {inputs_, shard_,
         std::make_unique<BoundStep>(planner_.plan(arguments, shard_).schedule, memories, *device_,
                                     planner_.target().link, before_update_)});
  } catch (const Pool::Exhausted&) {
    if (kept_.empty()) throw;
    drop_plans();
  }
}

}  // namespace solder
