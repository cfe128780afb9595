#include "plan.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "arena.h"

namespace solder {
namespace {

using Binding = KernelContext::Binding;
using Role = KernelContext::Role;

size_t bytes_of(const Value* value) { return byte_size(value->dtype(), value->type().sizes()); }

/// The storage behind a binding, or null for scratch memory.
const Value* storage_for(const Step& step, const Binding& binding, const Lowered& lowered) {
  switch (binding.role) {
    case Role::input: return Lowered::storage_of(step.context->node().input(binding.slot));
    case Role::narrow_input:
      return Lowered::storage_of(step.context->node().input(binding.slot)->producer()->input(0));
    case Role::output: return step.context->node().output(binding.slot);
    case Role::random: return lowered.random();
    default: return nullptr;
  }
}

}  // namespace

Plan::Plan(const Graph& graph, const std::vector<Lowered::Argument>& arguments,
           const std::vector<Port>& ports, void* random, Device& device, Pool& pool,
           const Lowered::Settings& settings, std::function<void()> before_update)
    : device_(device),
      lowered_(graph, arguments, device, settings),
      before_update_(std::move(before_update)) {
  std::vector<Carry> carries;
  addresses_[lowered_.random()] = random;
  for (size_t i = 0; i < ports.size(); ++i) {
    const Value* input = lowered_.inputs()[i];
    addresses_[input] = ports[i].address;
    summary_.peak_bytes += bytes_of(input);
    if (const std::optional<size_t> next = ports[i].next) {
      const Value* value = lowered_.outputs()[*next];
      if (input->constant() || !provably_same(input->type(), value->type())) {
        fail("'{}' cannot be carried over to {}", graph.outputs()[*next].name, *graph.inputs()[i]);
      }
      carries.emplace_back(input, Lowered::storage_of(value));
    }
  }
  drop_unneeded_steps(carries);
  update_in_place(carries);
  assign_addresses(pool);
  record(carries);
}

void Plan::move_inputs(const std::vector<void*>& addresses) {
  bool any = false;
  for (size_t i = 0; i < addresses.size(); ++i) {
    if (addresses[i])
      any |= std::exchange(addresses_.at(lowered_.inputs()[i]), addresses[i]) != addresses[i];
  }
  if (!any && step_) return;
  step_ = nullptr;  // In case recording fails.
  for (Step& step : lowered_.steps()) {
    for (Binding& binding : step.context->bindings()) {
      if (binding.role == Role::input || binding.role == Role::narrow_input)
        binding.address = addresses_.at(storage_for(step, binding, lowered_));
    }
  }
  step_ = device_.record(kernels_);
}

// What a step needs is what its kernel asked for, which may be less than its node's inputs.
void Plan::drop_unneeded_steps(std::vector<Carry>& carries) {
  std::vector<Step>& steps = lowered_.steps();
  const auto draws = [](const Step& step) {
    return std::ranges::count(step.context->bindings(), Role::random, &Binding::role) > 0;
  };
  if (std::ranges::any_of(steps, draws)) {
    carries.emplace_back(lowered_.random(), lowered_.next_random());
    last_read_[lowered_.next_random()] = steps.size();
  }
  for (const Value* output : lowered_.outputs())
    last_read_[Lowered::storage_of(output)] = steps.size();

  for (size_t i = steps.size(); i-- > 0;) {
    const auto is_read = [&](const Value* output) { return last_read_.contains(output); };
    if (std::ranges::none_of(steps[i].context->node().outputs(), is_read)) {
      steps[i].kernel = nullptr;
      steps[i].context->reset();
    }
    for (const Binding& binding : steps[i].context->bindings()) {
      if (const Value* storage = storage_for(steps[i], binding, lowered_))
        last_read_.try_emplace(storage, i);
    }
  }
}

// State is overwritten by the kernel that computes its next value, if that is its last reader.
void Plan::update_in_place(std::vector<Carry>& carries) {
  std::erase_if(carries, [&](const Carry& carry) {
    const auto& [state, next] = carry;
    const auto last = last_read_.find(state);
    if (last == last_read_.end() || addresses_.contains(next)) return false;
    const KernelContext& context = *lowered_.steps()[last->second].context;
    const Node& node = context.node();
    const auto reads_state = [&](const Value* input) {
      return input && Lowered::storage_of(input) == state;
    };
    const auto allows = [&](const std::pair<size_t, size_t>& slots) {
      return node.output(slots.first) == next && reads_state(node.input(slots.second));
    };
    if (std::ranges::none_of(context.in_place(), allows) ||
        std::ranges::count_if(node.inputs(), reads_state) > 1)
      return false;
    addresses_[next] = addresses_.at(state);
    first_update_ = std::min(first_update_, last->second);
    return true;
  });
}

const Value* Plan::dying_input(size_t step, const Binding& binding) {
  if (binding.role != Role::successor) return nullptr;
  const Node& node = lowered_.steps()[step].context->node();
  const Value* storage = Lowered::storage_of(node.input(binding.slot));
  const auto shares = [&](const Value* input) {
    return input && Lowered::storage_of(input) == storage;
  };
  const auto last = last_read_.find(storage);
  const bool dies = storage->producer() && last != last_read_.end() && last->second == step &&
                    std::ranges::count_if(node.inputs(), shares) == 1;
  return dies ? storage : nullptr;
}

void Plan::assign_addresses(Pool& pool) {
  std::vector<Step>& steps = lowered_.steps();
  std::vector<Lifetime> lifetimes;
  std::vector<void**> places;
  std::vector<std::pair<Binding*, const Value*>> successors;
  for (size_t i = 0; i < steps.size(); ++i) {
    for (Binding& binding : steps[i].context->bindings()) {
      const Value* storage = storage_for(steps[i], binding, lowered_);
      if (storage && (binding.role != Role::output || addresses_.contains(storage))) continue;
      if (const Value* input = dying_input(i, binding)) {
        successors.emplace_back(&binding, input);
        continue;
      }
      lifetimes.push_back({binding.bytes, i, storage ? last_read_.at(storage) : i});
      places.push_back(storage ? &addresses_[storage] : &binding.address);
    }
  }
  const ArenaLayout layout = lay_out_arena(lifetimes, Device::kAlignment);
  auto* arena = static_cast<std::byte*>(memory_.emplace_back(pool.allocate(layout.bytes)).get());
  for (size_t i = 0; i < places.size(); ++i) *places[i] = arena + layout.offsets[i];
  for (const auto& [binding, input] : successors) binding->address = addresses_.at(input);
  summary_.arena_bytes = layout.bytes;
  summary_.peak_bytes += layout.bytes;

  for (Step& step : steps) {
    for (Binding& binding : step.context->bindings()) {
      if (const Value* storage = storage_for(step, binding, lowered_))
        binding.address = address_of(storage);
    }
  }
  for (const Value* output : lowered_.outputs()) address_of(Lowered::storage_of(output));
}

void* Plan::address_of(const Value* value) {
  if (const auto found = addresses_.find(value); found != addresses_.end()) return found->second;
  if (!value->constant()) fail("no kernel writes {}", *value);
  summary_.peak_bytes += bytes_of(value);
  return addresses_[value] = memory_.emplace_back(device_.constant(*value->constant())).get();
}

void Plan::record(const std::vector<Carry>& copies) {
  const auto announce = [this] {
    if (before_update_) before_update_();
  };
  for (const Step& step : lowered_.steps()) {
    if (!step.kernel) continue;
    summary_.flops += step.context->flops();
    const bool updates_first = std::cmp_equal(&step - lowered_.steps().data(), first_update_);
    kernels_.emplace_back([&step, announce, updates_first] {
      try {
        if (updates_first) announce();
        step.kernel();
      } catch (const DeviceFailure&) {
        throw;
      } catch (const Error& error) {
        fail("{}: {}", step.origin, error.what());
      }
    });
  }
  summary_.kernels = kernels_.size();
  for (const auto& [state, next] : copies) {
    kernels_.emplace_back([&device = device_, to = address_of(state), from = address_of(next),
                           bytes = bytes_of(state), announce] {
      announce();
      device.copy(to, from, bytes);
    });
  }
  step_ = device_.record(kernels_);
}

std::vector<KernelTime> Plan::run_timed() {
  const auto start = std::chrono::steady_clock::now();
  const auto now = [&] {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  std::vector<KernelTime> times;
  for (const Step& step : lowered_.steps()) {
    if (!step.kernel) continue;
    KernelTime& time = times.emplace_back(step.context->node().op(), step.origin);
    time.flops = step.context->flops();
    for (const Binding& binding : step.context->bindings())
      time.bytes += storage_for(step, binding, lowered_) ? binding.bytes : 0;
    time.start = now();
    kernels_[times.size() - 1]();
    device_.synchronize();
    time.seconds = now() - time.start;
  }
  for (const Kernel& copy : std::span(kernels_).subspan(times.size())) copy();
  return times;
}

void Plan::download(size_t output, void* host) const {
  const Value* value = lowered_.outputs()[output];
  if (bytes_of(value) > 0)
    device_.download(host, addresses_.at(Lowered::storage_of(value)), bytes_of(value));
}

}  // namespace solder
