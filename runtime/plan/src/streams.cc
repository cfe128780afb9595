// The first stream waits for an exchange before it touches that one's memory. Where the exchange
// then frees memory, it also waits once that should long be done, which then costs nothing.
#include "streams.h"

#include <algorithm>
#include <deque>
#include <numeric>
#include <unordered_map>

#include "solder/ir/exchange.h"

namespace solder {

std::vector<size_t> find_waiters(const std::vector<Task>& tasks, const Device& device) {
  constexpr double kMargin = 1.5;  // For an exchange that is slower than its estimate.
  std::vector<size_t> waiters(tasks.size());
  std::iota(waiters.begin(), waiters.end(), 1);
  if (std::ranges::count(tasks, 1, &Task::stream) == 0) return waiters;

  struct UnderWay {
    size_t task;
    double end;
  };
  std::deque<UnderWay> under_way;
  std::unordered_map<const Value*, size_t> users;  // The last exchange of each storage.
  double now = 0;
  for (size_t i = 0; i < tasks.size(); ++i) {
    const Task& task = tasks[i];
    const double seconds = device.estimate_seconds(task.launch());
    std::optional<size_t> awaited;
    for (const auto* accesses : {&task.reads, &task.writes}) {
      for (const Task::Access& access : *accesses) {
        if (task.stream == 1) {
          users[access.location.storage] = i;
        } else if (const auto user = users.find(access.location.storage); user != users.end()) {
          awaited = std::max(awaited.value_or(0), user->second);
        }
      }
    }
    if (task.stream == 1) {
      const double start = std::max(now, under_way.empty() ? 0 : under_way.back().end);
      under_way.push_back({i, start + kMargin * seconds});
      waiters[i] = tasks.size();
      continue;
    }
    if (task.is_only_for_cold_starts && !awaited) continue;
    for (const auto& [exchange, end] : under_way) {
      if (end > now) break;
      if (Exchange::of(tasks[exchange].context->node()).kind == Exchange::Kind::scatter)
        awaited = std::max(awaited.value_or(0), exchange);
    }
    for (; !under_way.empty() && under_way.front().task <= awaited; under_way.pop_front())
      waiters[under_way.front().task] = i;
    now += seconds;
  }
  return waiters;
}

}  // namespace solder
