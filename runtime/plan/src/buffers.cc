#include "buffers.h"

#include <algorithm>
#include <numeric>
#include <unordered_set>

#include "arena.h"
#include "streams.h"

namespace solder {
namespace {

using Binding = KernelContext::Binding;
using Role = KernelContext::Role;

class Placer {
 public:
  Placer(const TaskSchedule& schedule, const std::vector<Task>& tasks, Buffers& buffers)
      : tasks_(tasks), buffers_(buffers) {
    for (size_t i = 0; i < tasks_.size(); ++i) {
      for (const Task::Access& read : tasks_[i].reads) last_use_[read.location.storage] = i;
      for (const Task::Access& write : tasks_[i].writes) {
        last_use_[write.location.storage] = i;
        first_write_.try_emplace(write.location.storage, i);
      }
    }
    for (const auto& [value, location] : schedule.outputs)
      last_use_[location.storage] = tasks_.size();
    last_use_[schedule.next_random] = tasks_.size();
  }

  /// A state is overwritten by the task that computes its next value, if that is its last reader,
  /// or is an exchange that comes after it.
  bool updates_in_place(const Carry& carry) {
    const Value* next = carry.next.storage;
    const auto last = last_use_.find(carry.state);
    const auto writer = first_write_.find(next);
    if (last == last_use_.end() || writer == first_write_.end() ||
        buffers_.in_place.contains(next) || bytes_of(next) != bytes_of(carry.state))
      return false;
    const Task& task = tasks_[writer->second];
    const Task::Access* read = only_read(task, carry.state);
    const auto allows = [&](const std::pair<size_t, size_t>& slots) {
      return task.context->node().output(slots.first) == next &&
             read->binding->slot == slots.second;
    };
    const bool replaces = last->second == writer->second && read &&
                          read->binding->bytes == bytes_of(next) &&
                          std::ranges::any_of(task.context->in_place(), allows);
    if (!replaces && !(task.is_exchange() && last->second < writer->second)) return false;
    buffers_.in_place[next] = carry.state;
    buffers_.first_update = std::min(buffers_.first_update, writer->second);
    return true;
  }

  /// It stays in the arena from step to step. Its next value is written over it, if that comes
  /// after its last reader.
  void keep(const Carry& ahead) {
    const Value* next = ahead.next.storage;
    const size_t last_read = std::exchange(last_use_[ahead.state], tasks_.size());
    kept_.push_back(ahead.state);
    const auto written = first_write_.find(next);
    if (written == first_write_.end() || written->second <= last_read ||
        bytes_of(next) != bytes_of(ahead.state) ||
        !buffers_.in_place.try_emplace(next, ahead.state).second)
      buffers_.copies.push_back(ahead);
  }

  void place() {
    std::vector<Lifetime> lifetimes;
    std::unordered_map<const Value*, size_t>& places =
        buffers_.results;  // At first, in `lifetimes`.
    for (const Value* storage : kept_) {
      places[storage] = lifetimes.size();
      lifetimes.push_back({bytes_of(storage), 0, tasks_.size()});
    }
    for (size_t i = 0; i < tasks_.size(); ++i) {
      auto write = tasks_[i].writes.begin();
      for (Binding& binding : tasks_[i].context->bindings()) {
        if (binding.role == Role::output) {
          const Value* storage = write++->location.storage;
          if (buffers_.in_place.contains(storage) || !buffers_.results.try_emplace(storage).second)
            continue;
          if (const Value* input =
                  bytes_of(storage) == binding.bytes ? overwritten_input(i, binding) : nullptr) {
            lifetimes[places[storage] = places.at(input)].last = last_use_.at(storage);
            continue;
          }
          places[storage] = lifetimes.size();
          lifetimes.push_back({bytes_of(storage), i, last_use_.at(storage)});
        } else if (const Task::Access* input = dying_input(i, binding)) {
          buffers_.scratch[i].push_back({&binding, input->location});
        } else if (binding.is_scratch()) {
          buffers_.scratch[i].push_back({&binding, {nullptr, std::ssize(lifetimes)}});
          lifetimes.push_back({binding.bytes, i, i});
        }
      }
    }
    outlast_exchanges(lifetimes);
    const ArenaLayout layout = lay_out_arena(lifetimes, Device::kAlignment);
    buffers_.arena_bytes = layout.bytes;
    for (auto& [storage, place] : places) place = layout.offsets[place];
    for (std::vector<Buffers::Scratch>& of_task : buffers_.scratch) {
      for (auto& [binding, place] : of_task) {
        if (!place.storage) place.offset = static_cast<int64_t>(layout.offsets[place.offset]);
      }
    }
    count_live_bytes(lifetimes);
  }

 private:
  /// Null unless the task reads that storage in one way, as a dense input.
  static const Task::Access* only_read(const Task& task, const Value* storage) {
    const auto is_of_it = [&](const Task::Access& x) { return x.location.storage == storage; };
    const auto found = std::ranges::find_if(task.reads, is_of_it);
    return std::ranges::count_if(task.reads, is_of_it) == 1 &&
                   found->binding->role == Role::input &&
                   std::ranges::none_of(task.writes, is_of_it)
               ? &*found
               : nullptr;
  }

  const Task::Access* dying_input(size_t i, const Binding& binding) const {
    if (binding.role != Role::successor) return nullptr;
    const auto read = std::ranges::find_if(
        tasks_[i].reads, [&](const Task::Access& x) { return x.binding->value == binding.value; });
    if (read == tasks_[i].reads.end()) return nullptr;
    const Value* storage = read->location.storage;
    return storage->producer() && last_use_.at(storage) == i ? only_read(tasks_[i], storage)
                                                             : nullptr;
  }

  /// The result in the arena that this output may take the place of, since nothing reads it later.
  const Value* overwritten_input(size_t i, const Binding& output) {
    for (const auto& [to, from] : tasks_[i].context->in_place()) {
      if (to != output.slot) continue;
      for (const Task::Access& read : tasks_[i].reads) {
        const Value* storage = read.location.storage;
        if (from == read.binding->slot && buffers_.results.contains(storage) &&
            last_use_.at(storage) == i && only_read(tasks_[i], storage) &&
            bytes_of(storage) == output.bytes && read.binding->bytes == output.bytes &&
            overwritten_.insert(storage).second)
          return storage;
      }
    }
    return nullptr;
  }

  /// The memory of a task on the second stream is in use until the first has waited for it.
  void outlast_exchanges(std::vector<Lifetime>& lifetimes) const {
    for (size_t i = 0; i < tasks_.size(); ++i) {
      if (tasks_[i].stream == 0) continue;
      for (const auto* accesses : {&tasks_[i].reads, &tasks_[i].writes}) {
        for (const Task::Access& access : *accesses) {
          const auto place = buffers_.results.find(access.location.storage);
          if (place == buffers_.results.end()) continue;
          size_t& last = lifetimes[place->second].last;
          last = std::max(last, buffers_.waiters[i] - 1);
        }
      }
    }
  }

  void count_live_bytes(const std::vector<Lifetime>& lifetimes) {
    std::vector<size_t>& live = buffers_.live_bytes;
    live.resize(tasks_.size() + 2);
    for (const auto& [bytes, first, last] : lifetimes) {
      live[first] += bytes;
      live[last + 1] -= bytes;
    }
    std::partial_sum(live.begin(), live.end(), live.begin());
    live.pop_back();
  }

  const std::vector<Task>& tasks_;
  Buffers& buffers_;
  std::unordered_map<const Value*, size_t> last_use_, first_write_;  // By storage.
  std::vector<const Value*> kept_;
  std::unordered_set<const Value*> overwritten_;
};

}  // namespace

Buffers::Buffers(const TaskSchedule& schedule, const std::vector<Task>& tasks, const Device& device)
    : copies(schedule.carries), scratch(tasks.size()), waiters(find_waiters(tasks, device)) {
  Placer placer(schedule, tasks, *this);
  std::erase_if(copies, [&](const Carry& carry) { return placer.updates_in_place(carry); });
  for (const Carry& carry : schedule.ahead) placer.keep(carry);
  placer.place();
}

}  // namespace solder
