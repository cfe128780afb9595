#include "tuning.h"

#include <algorithm>

#include "codegen/cache.h"

namespace solder::cuda {
namespace {

/// The best of a few runs, after one that is not counted.
float milliseconds_of(const Gpu& gpu, const Kernel& kernel) {
  constexpr int kRuns = 5;
  std::vector<Owned<cudaEvent_t>> events;
  for (int run = 0; run <= kRuns; ++run) {
    kernel();
    events.push_back(make_owned("cudaEventCreateWithFlags", cudaEventDestroy,
                                cudaEventCreateWithFlags, cudaEventDefault));
    check(
        cudaEventRecordWithFlags(events.back().get(), gpu.stream().handle, cudaEventRecordDefault),
        "cudaEventRecordWithFlags");
  }
  gpu.wait();
  std::vector<float> times(kRuns);
  for (int run = 0; run < kRuns; ++run)
    check(cudaEventElapsedTime(&times[run], events[run].get(), events[run + 1].get()),
          "cudaEventElapsedTime");
  return std::ranges::min(times);
}

}  // namespace

size_t fastest_of(const Gpu& gpu, const std::string& key, size_t count,
                  const std::function<Kernel(size_t)>& candidate) {
  if (count == 1) return 0;
  const std::string whole = str("the fastest of {} on {}\n{}", count, gpu.model().name, key);
  if (const std::optional<std::string> known = cached(whole)) return std::stoul(*known);
  std::vector<float> times;
  while (times.size() < count) times.push_back(milliseconds_of(gpu, candidate(times.size())));
  const size_t best = std::ranges::min_element(times) - times.begin();
  keep_in_cache(whole, std::to_string(best));
  return best;
}

Memory made_up_operand(const Gpu& gpu, size_t bytes) {
  constexpr int kByte = 0x3c;
  Memory memory = Gpu::allocate(bytes);
  check(cudaMemsetAsync(memory.get(), kByte, bytes, gpu.stream().handle), "cudaMemsetAsync");
  return memory;
}

}  // namespace solder::cuda
