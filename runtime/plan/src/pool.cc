#include "pool.h"

#include <map>
#include <mutex>

namespace solder {

struct Pool::Ledger {
  std::shared_ptr<Device> device;
  size_t block_bytes, limit;
  Memory block;
  std::map<size_t, size_t> parts;  // The end of each that is in use, by its start.
  size_t beyond = 0;
  std::mutex mutex;  // Whoever holds an output may let go of it on any thread.

  /// The first gap that is large enough.
  std::optional<size_t> find_gap(size_t bytes) const {
    size_t start = 0;
    for (const auto& [first, end] : parts) {
      if (first - start >= bytes) break;
      start = end;
    }
    return start + bytes <= block_bytes ? std::optional(start) : std::nullopt;
  }
};

Pool::Pool(std::shared_ptr<Device> device, size_t block_bytes, size_t limit)
    : ledger_(std::make_shared<Ledger>(std::move(device), block_bytes, limit)) {
  if (limit != 0 && block_bytes > limit)
    fail("an initial pool of {} bytes exceeds the memory limit of {}", block_bytes, limit);
  if (block_bytes > 0) ledger_->block = ledger_->device->allocate(block_bytes);
}

Memory Pool::allocate(size_t bytes) {
  Ledger& ledger = *ledger_;
  const std::scoped_lock lock(ledger.mutex);
  const size_t padded = std::max<size_t>((bytes + Device::kAlignment - 1) / Device::kAlignment, 1) *
                        Device::kAlignment;
  if (const std::optional<size_t> start = ledger.find_gap(padded)) {
    ledger.parts[*start] = *start + padded;
    return {static_cast<char*>(ledger.block.get()) + *start,
            [kept = ledger_, first = *start](void*) {
              const std::scoped_lock held(kept->mutex);
              kept->parts.erase(first);
            }};
  }
  if (const size_t used = ledger.block_bytes + ledger.beyond;
      ledger.limit != 0 && bytes > ledger.limit - used)
    throw Exhausted(str("the memory limit is {} bytes, but {} more are needed beside the {} taken",
                        ledger.limit, bytes, used));
  const Memory memory = ledger.device->allocate(bytes);
  ledger.beyond += bytes;
  return {memory.get(), [kept = ledger_, memory, bytes](void*) {
            const std::scoped_lock held(kept->mutex);
            kept->beyond -= bytes;
          }};
}

}  // namespace solder
