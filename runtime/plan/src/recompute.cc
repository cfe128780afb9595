// The forward pass is cut into stretches where few bytes cross. What stays within a stretch is let
// go of, and computed again when the backward pass first needs it. So no task runs more than twice.
// A repeat is the same kernel on the same operands, and gives the same bits.
#include "recompute.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "buffers.h"
#include "solder/ir/gradient.h"

namespace solder {
namespace {

size_t bytes_beside_arena(const TaskSchedule& schedule, const Device& device) {
  return schedule.input_bytes() + schedule.constant_bytes() + device.workspace_bytes() +
         sizeof(RandomState);
}

/// Where the backward pass starts. Without a grad op's product, it is where the arena is fullest.
size_t turning_point(const TaskSchedule& schedule, const Device& device) {
  const std::vector<Task>& tasks = schedule.tasks;
  const auto first = std::ranges::find_if(tasks, [](const Task& task) {
    return task.context->flops() > 0 && task.origin.node && is_grad(*task.origin.node);
  });
  if (first != tasks.end()) return first - tasks.begin();
  const std::vector<size_t> live = Buffers(schedule, tasks, device).live_bytes;
  return std::ranges::max_element(live) - live.begin();
}

class Recomputer {
 public:
  struct Choice {
    std::vector<size_t> ends;     ///< Of the stretches that are let go of, from the first on.
    bool keeps_products = false;  ///< Then only what is cheap is computed again.
  };
  struct Outcome {
    Choice choice;
    size_t arena_bytes = 0;
    double seconds = 0;
  };

  Recomputer(TaskSchedule& schedule, const Device& device)
      : schedule_(schedule),
        tasks_(schedule.tasks),
        device_(device),
        turn_(turning_point(schedule, device)) {
    trace_results();
  }

  /// For 2, 4, 8… stretches. The last of them is always kept.
  std::vector<Outcome> boldest() {
    constexpr size_t kMostStretches = 256;
    std::vector<Outcome> all = {outcome_of({})};
    for (size_t count = 2; count <= std::min(turn_, kMostStretches); count *= 2) {
      const std::vector<size_t> ends = cuts(count);
      for (const bool keeps_products : {true, false})
        all.push_back(outcome_of({ends, keeps_products}));
    }
    return all;
  }

  /// With as few stretches as fit. The first are the best to let go of, since they last longest.
  Outcome mildest(Outcome fitting, size_t most_bytes) {
    for (size_t least = 0; least < fitting.choice.ends.size();) {
      Choice fewer = fitting.choice;
      fewer.ends.resize(std::midpoint(least, fewer.ends.size()));
      if (Outcome tried = outcome_of(fewer); tried.arena_bytes <= most_bytes) {
        fitting = std::move(tried);
      } else {
        least = fewer.ends.size() + 1;
      }
    }
    return fitting;
  }

  std::vector<Task> tasks_for(const Choice& choice) {
    std::vector<Task> all(tasks_.begin(), tasks_.begin() + static_cast<ptrdiff_t>(turn_));
    Slots is_repeated(turn_);
    for (Task task : std::span(tasks_).subspan(turn_)) {
      for (const size_t i : repeats_before(task, choice, is_repeated)) {
        Task& repeat = all.emplace_back(tasks_[i]);
        read_twins(repeat, choice);
        for (Task::Access& write : repeat.writes) write.location.storage = twin_of(write);
      }
      read_twins(task, choice);
      all.push_back(std::move(task));
    }
    return all;
  }

 private:
  /// A storage that the forward pass writes.
  struct Result {
    std::vector<size_t> writers;
    size_t last_forward_use = 0;
    bool is_read_later = false, has_product = false, must_stay = false;
    const Value* twin = nullptr;  // What its writers write when they are repeated.
  };

  void trace_results() {
    for (size_t i = 0; i < tasks_.size(); ++i) {
      for (const Task::Access& read : tasks_[i].reads) {
        Result* result = result_at(read.location);
        if (result && i < turn_) result->last_forward_use = i;
        if (result && i >= turn_) result->is_read_later = true;
      }
      for (const Task::Access& write : tasks_[i].writes) {
        Result* result = i < turn_ ? &results_[write.location.storage] : result_at(write.location);
        if (!result) continue;
        result->writers.push_back(i);
        result->last_forward_use = std::min(i, turn_ - 1);
        result->has_product |= tasks_[i].context->flops() > 0;
        result->must_stay |= i >= turn_ || tasks_[i].is_exchange();
      }
    }
    for (const auto& [value, location] : schedule_.outputs) {
      if (Result* result = result_at(location)) result->must_stay = true;
    }
  }

  Result* result_at(const Location& location) {
    const auto found = results_.find(location.storage);
    return found == results_.end() ? nullptr : &found->second;
  }

  /// Between so many stretches, which leave about as much each for the backward pass.
  std::vector<size_t> cuts(size_t count) const {
    // Of a cut before each task: what was left before it, and what would cross it.
    std::vector<size_t> left(turn_ + 1), crossing(turn_ + 1);
    for (const auto& [storage, result] : results_) {
      if (result.is_read_later) left[result.writers.front() + 1] += bytes_of(storage);
      crossing[result.writers.front() + 1] += bytes_of(storage);
      crossing[result.last_forward_use + 1] -= bytes_of(storage);
    }
    for (auto* steps : {&left, &crossing})
      std::partial_sum(steps->begin(), steps->end(), steps->begin());
    const auto place_of = [&](size_t halves) {
      return std::ranges::lower_bound(left, left.back() / (2 * count) * halves) - left.begin();
    };
    std::vector<size_t> ends;
    for (size_t k = 1; k < count; ++k) {
      const auto first = crossing.begin() + place_of(2 * k - 1);
      const auto last = crossing.begin() + place_of(2 * k + 1);
      if (first != last) ends.push_back(std::min_element(first, last) - crossing.begin());
    }
    return ends;
  }

  bool is_let_go(const Location& location, const Choice& choice) {
    const Result* result = result_at(location);
    if (!result || result->must_stay || (choice.keeps_products && result->has_product))
      return false;
    const auto end = std::ranges::upper_bound(choice.ends, result->writers.front());
    return end != choice.ends.end() && result->last_forward_use < *end;
  }

  /// The tasks that must run again before `task` can, in their order.
  std::set<size_t> repeats_before(const Task& task, const Choice& choice, Slots& is_repeated) {
    std::set<size_t> found;
    for (std::vector pending{&task}; !pending.empty();) {
      const Task& reader = *pending.back();
      pending.pop_back();
      for (const Task::Access& read : reader.reads) {
        if (!is_let_go(read.location, choice)) continue;
        for (const size_t writer : result_at(read.location)->writers) {
          if (is_repeated[writer]) continue;
          is_repeated[writer] = true;
          found.insert(writer);
          pending.push_back(&tasks_[writer]);
        }
      }
    }
    return found;
  }

  const Value* twin_of(const Task::Access& access) {
    const Value*& twin = result_at(access.location)->twin;
    return twin ? twin : twin = schedule_.twin_of(access.location.storage);
  }

  void read_twins(Task& task, const Choice& choice) {
    for (Task::Access& read : task.reads) {
      if (is_let_go(read.location, choice)) read.location.storage = twin_of(read);
    }
  }

  Outcome outcome_of(const Choice& choice) {
    const std::vector<Task> tasks = tasks_for(choice);
    Outcome outcome{choice, Buffers(schedule_, tasks, device_).arena_bytes};
    for (const Task& task : tasks) outcome.seconds += device_.estimate_seconds(task.launch());
    return outcome;
  }

  TaskSchedule& schedule_;
  const std::vector<Task>& tasks_;
  const Device& device_;
  size_t turn_;
  std::unordered_map<const Value*, Result> results_;
};

std::string in_mebibytes(size_t bytes) {
  return str("{:.1f} MiB", std::ceil(static_cast<double>(bytes) / (1 << 20) * 10) / 10);
}

}  // namespace

size_t peak_bytes_of(const TaskSchedule& schedule, const Device& device) {
  return bytes_beside_arena(schedule, device) +
         Buffers(schedule, schedule.tasks, device).arena_bytes;
}

void recompute(TaskSchedule& schedule, const Recomputing& how, const Device& device) {
  using Outcome = Recomputer::Outcome;
  Recomputer recomputer(schedule, device);
  const std::vector<Outcome> boldest = recomputer.boldest();
  const size_t least = std::ranges::min(boldest, {}, &Outcome::arena_bytes).arena_bytes;
  const size_t beside = bytes_beside_arena(schedule, device);
  if (how.memory_limit > 0 && beside + least > how.memory_limit) {
    fail(
        "the memory limit is {} bytes, and a step needs {} ({}) even with recomputing: {} for the "
        "weights, their state and the inputs, and {} for what it computes",
        how.memory_limit, beside + least, in_mebibytes(beside + least), in_mebibytes(beside),
        in_mebibytes(least));
  }
  // The last hundredth is not worth any time.
  size_t most = how.always ? least + least / 100 : SIZE_MAX;
  if (how.memory_limit > 0) most = std::min(most, how.memory_limit - beside);
  std::vector<Outcome> fitting;
  for (const Outcome& outcome : boldest) {
    if (outcome.arena_bytes <= most) fitting.push_back(recomputer.mildest(outcome, most));
  }
  schedule.tasks = recomputer.tasks_for(std::ranges::min(fitting, {}, &Outcome::seconds).choice);
}

}  // namespace solder
