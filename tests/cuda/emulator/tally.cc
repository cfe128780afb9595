#include "tally.h"

#include <bitset>
#include <optional>
#include <unordered_map>
#include <utility>

#include "emulator.h"

namespace solder::emulator {
namespace {

class ByteSet {
 public:
  /// Returns how many were new.
  int64_t add(const void* address, size_t bytes) {
    int64_t added = 0;
    for (auto at = reinterpret_cast<uintptr_t>(address); bytes > 0; --bytes, ++at) {
      auto is_in = pages_[at / kPage][at % kPage];
      added += is_in ? 0 : 1;
      is_in = true;
    }
    return added;
  }

 private:
  static constexpr size_t kPage = 4096;
  std::unordered_map<uintptr_t, std::bitset<kPage>> pages_;
};

std::optional<std::vector<CountedLaunch>> counted;
ByteSet bytes_read, bytes_written;

void note(ByteSet& set, const void* address, size_t bytes) {
  if (counted && !counted->empty() && memory::holds(address, bytes))
    counted->back().bytes += set.add(address, bytes);
}

}  // namespace

std::vector<CountedLaunch> count_launches(const std::function<void()>& work) {
  std::vector<CountedLaunch>& launches = counted.emplace();
  work();
  std::vector<CountedLaunch> all = std::move(launches);
  counted.reset();
  return all;
}

bool tally::is_counting() { return counted.has_value(); }

void tally::begin_launch(int64_t threads) {
  if (!counted) return;
  counted->push_back({.threads = threads});
  bytes_read = bytes_written = {};
}

void tally::read(const void* address, size_t bytes) { note(bytes_read, address, bytes); }
void tally::wrote(const void* address, size_t bytes) { note(bytes_written, address, bytes); }

}  // namespace solder::emulator
