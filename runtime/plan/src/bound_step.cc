#include "bound_step.h"

#include <algorithm>
#include <unordered_set>

#include "solder/ir/op.h"

namespace solder {
namespace {

std::vector<Carry> carries_of(const Schedule& schedule,
                              const std::vector<std::optional<size_t>>& next) {
  std::vector<Carry> carries;
  for (size_t i = 0; i < next.size(); ++i) {
    const std::optional<size_t> output = next[i];
    if (!output) continue;
    const Value* state = schedule.inputs[i];
    const auto& [value, location] = schedule.outputs[*output];
    if (!provably_same(state->type(), value->type()))
      fail("the next value of {} is {}, so it cannot be carried over", *state, value->type());
    carries.push_back({state, location});
  }
  return carries;
}

/// A task as one launch, by its operands.
Launch launch_of(const Task& task) {
  const Node& node = task.context->node();
  // A Fusion has flops only if its body starts with a convolution.
  const OpKind kind = node.is("Fusion") ? OpKind::window : node.def()->going_forward().kind;
  Launch launch{.flops = task.context->flops()};
  for (const auto* accesses : {&task.reads, &task.writes}) {
    for (const Task::Access& access : *accesses)
      launch.bytes += static_cast<int64_t>(access.binding->bytes);
  }
  if (launch.flops == 0) return launch;
  switch (kind) {
    case OpKind::attention: launch.kind = Launch::Kind::attention; break;
    case OpKind::window: launch.kind = Launch::Kind::convolution; break;
    default: launch.kind = Launch::Kind::product;
  }
  return launch;
}

}  // namespace

BoundStep::BoundStep(std::unique_ptr<Schedule> schedule,
                     const std::vector<std::optional<size_t>>& next, const Memories& memories,
                     Device& device, const std::function<void()>& before_update)
    : device_(device),
      schedule_(std::move(schedule)),
      buffers_(*schedule_, carries_of(*schedule_, next)) {
  bind(memories);
  gather_kernels(before_update ? before_update : [] {});
  summary_ = {.kernels = schedule_->tasks.size(),
              .arena_bytes = buffers_.arena_bytes,
              .peak_bytes = buffers_.arena_bytes + constant_bytes_};
  for (const Value* input : schedule_->inputs) summary_.peak_bytes += bytes_of(input);
  for (const Task& task : schedule_->tasks) summary_.flops += task.context->flops();
}

void BoundStep::bind(const Memories& memories) {
  addresses_[schedule_->random] = memories.random;
  for (size_t i = 0; i < memories.inputs.size(); ++i)
    addresses_[schedule_->inputs[i]] = memories.inputs[i];
  // A larger arena replaces other plans, so their constants are taken over first.
  bind_constants(memories);
  auto* arena =
      static_cast<std::byte*>(memory_.emplace_back(memories.arena(buffers_.arena_bytes)).get());
  for (const auto& [storage, offset] : buffers_.results) addresses_[storage] = arena + offset;
  for (const auto& [next, state] : buffers_.in_place) addresses_[next] = addresses_.at(state);

  const auto provide = [&](const Value* storage) {
    // A kernel need not ask for an output that is empty.
    if (bytes_of(storage) == 0) addresses_.try_emplace(storage, arena);
    if (!addresses_.contains(storage)) fail("no kernel writes {}", *storage);
  };
  for (const auto& [value, location] : schedule_->outputs) provide(location.storage);
  for (const Task& task : schedule_->tasks) {
    for (const Task::Access& read : task.reads) provide(read.location.storage);
    for (const auto& [location, binding] : task.writes) binding->address = address_of(location);
  }
  for (const auto& [binding, offset] : buffers_.scratch) binding->address = arena + offset;
  for (const auto& [binding, location] : buffers_.successors)
    binding->address = address_of(location);
  bind_reads();
}

void BoundStep::bind_constants(const Memories& memories) {
  std::unordered_set<const void*> counted;
  const auto provide = [&](const Value* storage) {
    const Tensor* constant = storage->constant();
    if (!constant || bytes_of(storage) == 0 || addresses_.contains(storage) ||
        buffers_.results.contains(storage) || buffers_.in_place.contains(storage))
      return;
    if (counted.insert(constant->data()).second) constant_bytes_ += constant->byte_size();
    addresses_[storage] = memory_.emplace_back(memories.constant(*constant)).get();
  };
  for (const auto& [value, location] : schedule_->outputs) provide(location.storage);
  for (const Task& task : schedule_->tasks) {
    for (const Task::Access& read : task.reads) provide(read.location.storage);
  }
}

void BoundStep::bind_reads() {
  for (const Task& task : schedule_->tasks) {
    for (const auto& [location, binding] : task.reads) binding->address = address_of(location);
  }
}

void* BoundStep::address_of(Location location) const {
  return static_cast<std::byte*>(addresses_.at(location.storage)) + location.offset;
}

void BoundStep::gather_kernels(const std::function<void()>& before_update) {
  for (const Task& task : schedule_->tasks) {
    const bool updates_first = kernels_.size() == buffers_.first_update;
    kernels_.emplace_back([&task, announce = updates_first ? before_update : nullptr] {
      try {
        if (announce) announce();
        task.kernel();
      } catch (const DeviceFailure&) {
        throw;
      } catch (const Error& error) {
        fail("{}: {}", task.origin, error.what());
      }
    });
  }
  for (const auto& [state, next] : buffers_.copies) {
    kernels_.emplace_back([&device = device_, to = address_of({state}), from = address_of(next),
                           bytes = bytes_of(state), before_update] {
      before_update();
      device.copy(to, from, bytes);
    });
  }
}

void BoundStep::record(const std::vector<void*>& inputs) {
  bool has_moved = false;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i])
      has_moved |= std::exchange(addresses_.at(schedule_->inputs[i]), inputs[i]) != inputs[i];
  }
  if (!has_moved && recorded_) return;
  recorded_ = nullptr;  // In case recording fails.
  bind_reads();
  if (!schedule_->ahead.empty()) warm_ = device_.record(kernels_for(Start::warm));
  recorded_ = device_.record(kernels_);
}

std::vector<size_t> BoundStep::places_for(Start start) const {
  const std::vector<Task>& tasks = schedule_->tasks;
  std::vector<size_t> places;
  for (size_t i = 0; i < kernels_.size(); ++i) {
    if (start == Start::cold || i >= tasks.size() || !tasks[i].is_only_for_cold_starts)
      places.push_back(i);
  }
  return places;
}

std::vector<Kernel> BoundStep::kernels_for(Start start) const {
  std::vector<Kernel> kernels;
  for (const size_t i : places_for(start)) kernels.push_back(kernels_[i]);
  return kernels;
}

std::vector<PlannedLaunch> BoundStep::launches_of(size_t i) const {
  const std::vector<Task>& tasks = schedule_->tasks;
  PlannedLaunch each{.op = "Copy", .live_bytes = buffers_.live_bytes[std::min(i, tasks.size())]};
  if (i < tasks.size()) {
    each.launch = launch_of(tasks[i]);
    each.op = tasks[i].op;
    if (const Node* source = tasks[i].origin.node) each.nodes = {label_of(*source)};
    for (const Node* source : tasks[i].origin.others) each.nodes.push_back(label_of(*source));
    each.stream = tasks[i].stream;
  } else {
    const Value* state = buffers_.copies[i - tasks.size()].state;
    each.launch.bytes = 2 * static_cast<int64_t>(bytes_of(state));
  }
  std::vector<PlannedLaunch> all;
  for (const Launch& launch : device_.launches_of(kernels_[i], each.launch)) {
    PlannedLaunch& planned = all.emplace_back(each);
    planned.launch = launch;
    planned.seconds = device_.estimate_seconds(launch);
    if (each.op == "AllReduce") planned.launch.kind = Launch::Kind::collective;
  }
  return all;
}

std::vector<PlannedLaunch> BoundStep::launches() const {
  std::vector<PlannedLaunch> all;
  for (const size_t i : places_for(Start::warm))
    std::ranges::move(launches_of(i), std::back_inserter(all));
  return all;
}

std::vector<KernelTime> BoundStep::run_timed(Start start) const {
  const std::vector<double> marks = device_.run_timed(kernels_for(start));
  std::vector<KernelTime> times;
  for (const size_t i : places_for(start)) {
    if (i >= schedule_->tasks.size()) break;
    const Task& task = schedule_->tasks[i];
    const double* mark = &marks[times.size()];
    KernelTime& time = times.emplace_back(task.op, to_string(task.origin), mark[0],
                                          mark[1] - mark[0], task.context->flops());
    time.is_fallback = task.is_fallback;
    for (const PlannedLaunch& planned : launches_of(i)) {
      time.bytes += planned.launch.bytes;
      time.estimated_seconds += planned.seconds;
    }
  }
  return times;
}

void BoundStep::download(size_t output, void* host) const {
  const auto& [value, location] = schedule_->outputs[output];
  if (bytes_of(value) > 0) device_.download(host, address_of(location), bytes_of(value));
}

}  // namespace solder
