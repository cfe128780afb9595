#include "bound_step.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "borrowed.h"
#include "solder/kernels/link.h"

namespace solder {

BoundStep::BoundStep(std::unique_ptr<TaskSchedule> schedule, const Memories& memories,
                     Device& device, Link* link, const std::function<void()>& before_update)
    : device_(device),
      link_(std::ranges::any_of(schedule->tasks, &Task::is_exchange) ? link : nullptr),
      schedule_(std::move(schedule)),
      buffers_(*schedule_, schedule_->tasks, device),
      constant_bytes_(schedule_->constant_bytes()) {
  bind(memories);
  gather_kernels(before_update ? before_update : [] {});
  summary_ = {.kernels = schedule_->tasks.size(),
              .arena_bytes = buffers_.arena_bytes,
              .peak_bytes = buffers_.arena_bytes + constant_bytes_ + schedule_->input_bytes()};
  for (const Task& task : schedule_->tasks) summary_.flops += task.context->flops();
}

void BoundStep::bind(const Memories& memories) {
  addresses_[schedule_->random] = memories.random;
  for (size_t i = 0; i < memories.inputs.size(); ++i)
    addresses_[schedule_->inputs[i]] = memories.inputs[i];
  // A larger arena replaces other plans, so their constants are taken over first.
  for (const Value* constant : schedule_->constants())
    addresses_[constant] = memory_->emplace_back(memories.constant(*constant->constant())).get();
  arena_ =
      static_cast<std::byte*>(memory_->emplace_back(memories.arena(buffers_.arena_bytes)).get());
  for (const auto& [storage, offset] : buffers_.results) addresses_[storage] = arena_ + offset;
  for (const auto& [next, state] : buffers_.in_place) addresses_[next] = addresses_.at(state);

  const auto provide = [&](const Value* storage) {
    // A kernel need not ask for an output that is empty.
    if (bytes_of(storage) == 0) addresses_.try_emplace(storage, arena_);
    if (!addresses_.contains(storage)) fail("no kernel writes {}", *storage);
  };
  for (const auto& [value, location] : schedule_->outputs) provide(location.storage);
  for (size_t i = 0; i < schedule_->tasks.size(); ++i) {
    for (const Task::Access& read : schedule_->tasks[i].reads) provide(read.location.storage);
    bind_task(i);
  }
}

void BoundStep::bind_task(size_t i) const {
  for (const auto* accesses : {&schedule_->tasks[i].reads, &schedule_->tasks[i].writes}) {
    for (const auto& [location, binding] : *accesses) binding->address = address_of(location);
  }
  for (const auto& [binding, place] : buffers_.scratch[i])
    binding->address = place.storage ? address_of(place) : arena_ + place.offset;
}

void* BoundStep::address_of(Location location) const {
  return static_cast<std::byte*>(addresses_.at(location.storage)) + location.offset;
}

void BoundStep::gather_kernels(const std::function<void()>& before_update) {
  const std::vector<Task>& tasks = schedule_->tasks;
  for (size_t i = 0; i < tasks.size(); ++i) {
    kernels_.emplace_back([this, i, &task = tasks[i], runs_twice = tasks[i].context.use_count() > 1,
                           announce = i == buffers_.first_update ? before_update : nullptr] {
      try {
        if (announce) announce();
        if (runs_twice) bind_task(i);
        task.kernel();
      } catch (const DeviceFailure&) {
        throw;
      } catch (const Error& error) {
        fail("{}: {}", task.origin, error.what());
      }
    });
  }
  for (const auto& [state, next] : buffers_.copies) {
    kernels_.emplace_back([this, state, next, bytes = bytes_of(state), before_update] {
      before_update();
      device_.copy(address_of({state}), address_of(next), bytes);
    });
  }
  // Waiting for one exchange is waiting for all before it. A step's end waits for any that is left.
  size_t served = kernels_.size();
  for (size_t i = tasks.size(); i-- > 0;) {
    if (!tasks[i].finish || buffers_.waiters[i] >= served) continue;
    served = buffers_.waiters[i];
    kernels_[served] = in_sequence({tasks[i].finish, kernels_[served]});
  }
}

void BoundStep::record(const std::vector<void*>& inputs) {
  static std::atomic<uint64_t> names_given = 0;
  bool has_moved = false;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i])
      has_moved |= std::exchange(addresses_.at(schedule_->inputs[i]), inputs[i]) != inputs[i];
  }
  if (!has_moved && name_ != 0) return;
  name_ = 0;  // In case recording fails.
  for (const auto& [next, state] : buffers_.in_place) addresses_[next] = addresses_.at(state);
  for (size_t i = 0; has_moved && i < schedule_->tasks.size(); ++i) bind_task(i);
  if (!link_) {
    recorded_ = warm_ = nullptr;  // The device may use them again.
    if (!schedule_->ahead.empty()) warm_ = device_.record(kernels_for(Start::warm));
    recorded_ = device_.record(kernels_);
  }
  name_ = names_given += 2;
}

void BoundStep::run(Start start) const {
  const bool is_warm = start == Start::warm && !schedule_->ahead.empty();
  if (!link_) return (is_warm ? warm_ : recorded_)();
  link_->run(name_ + (is_warm ? 1 : 0), [&] { return device_.record(kernels_for(start)); });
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
    each.launch = tasks[i].launch();
    each.op = tasks[i].op;
    if (const Node* source = tasks[i].origin.node) each.nodes = {label_of(*source)};
    for (const Node* source : tasks[i].origin.others) each.nodes.push_back(label_of(*source));
    each.stream = tasks[i].stream;
  } else {
    const Value* state = buffers_.copies[i - tasks.size()].state;
    each.launch.bytes = 2 * static_cast<int64_t>(bytes_of(state));
  }
  std::vector<PlannedLaunch> all;
  for (const Launch& launch : each.launch.kind == Launch::Kind::collective
                                  ? std::vector{each.launch}
                                  : device_.launches_of(kernels_[i], each.launch)) {
    PlannedLaunch& planned = all.emplace_back(each);
    planned.launch = launch;
    planned.seconds = device_.estimate_seconds(launch);
  }
  return all;
}

std::vector<PlannedLaunch> BoundStep::launches() const {
  std::vector<PlannedLaunch> all;
  std::array<double, 2> clocks{};                    // When each stream is free.
  std::vector<double> awaited(kernels_.size() + 1);  // When what each waits for is done.
  for (const size_t i : places_for(Start::warm)) {
    clocks[0] = std::max(clocks[0], awaited[i]);
    for (PlannedLaunch& launch : launches_of(i)) {
      launch.start = std::max(clocks[0], clocks[launch.stream]);
      clocks[launch.stream] = launch.start + launch.seconds;
      if (launch.stream == 1) awaited[buffers_.waiters[i]] = clocks[1];
      all.push_back(std::move(launch));
    }
  }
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

Tensor BoundStep::output_in_place(size_t output) const {
  const auto& [value, location] = schedule_->outputs[output];
  return view_of(address_of(location), value->dtype(), value->type().sizes(), memory_);
}

void BoundStep::download(size_t output, void* host) const {
  const auto& [value, location] = schedule_->outputs[output];
  if (bytes_of(value) > 0) device_.download(host, address_of(location), bytes_of(value));
}

}  // namespace solder
