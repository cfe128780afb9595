// Device memory: a range of addresses that the host cannot touch.
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>

#include "emulator.h"

namespace solder::emulator::memory {
namespace {

constexpr size_t kReserved = size_t{1} << 38;
constexpr size_t kPage = 4096;
/// On both sides of an allocation. It also leaves that no more aligned than CUDA promises.
constexpr size_t kFence = 256;
constexpr unsigned char kPoison = 0xff;  // NaN as a float.

constexpr size_t footprint(size_t bytes) {
  return (bytes + 2 * kFence + kPage - 1) / kPage * kPage;
}

char* reserve_addresses() {
  void* base =
      mmap(nullptr, kReserved, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  // Each wait changes the protection of every page, and cuBLASLt's workspace is 8,192 small ones.
  madvise(base, kReserved, MADV_HUGEPAGE);
  return static_cast<char*>(base);
}

struct Heap {
  char* base = reserve_addresses();
  size_t top = 0;  // Addresses are not used again while anything lives, so stale ones show.
  size_t used = 0;
  std::map<const char*, size_t> live, reserved;
};

Heap& heap() {
  static Heap* const kHeap = new Heap;  // Static devices may free memory after exit() has begun.
  return *kHeap;
}

__attribute__((no_sanitize_address)) bool is_intact(const char* fence) {
  unsigned char all = kPoison;
  for (size_t i = 0; i < kFence; ++i) all &= fence[i];
  return all == kPoison;
}

bool is_mapped(uintptr_t address) {
  unsigned char resident = 0;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return mincore(reinterpret_cast<void*>(address / kPage * kPage), 1, &resident) == 0;
}

}  // namespace

void* allocate(size_t bytes) {
  Heap& h = heap();
  const std::string_view limit = setting("MEMORY");
  const size_t capacity = limit.empty() ? size_t{8} << 30 : std::stoull(std::string(limit));
  require(h.base != MAP_FAILED && bytes <= capacity && h.used + bytes <= capacity &&
              h.top + footprint(bytes) <= kReserved,
          cudaErrorMemoryAllocation, "out of memory");
  char* first = h.base + h.top;
  h.top += footprint(bytes);
  h.used += bytes;
  mprotect(first, footprint(bytes), PROT_READ | PROT_WRITE);
  std::memset(first, kPoison, footprint(bytes));
  mprotect(first, footprint(bytes), PROT_NONE);
  ASAN_POISON_MEMORY_REGION(first, footprint(bytes));
  ASAN_UNPOISON_MEMORY_REGION(first + kFence, bytes);
  h.live[first + kFence] = bytes;
  return first + kFence;
}

void release(void* address) {
  Heap& h = heap();
  const auto found = h.live.find(static_cast<char*>(address));
  require(found != h.live.end(), cudaErrorInvalidValue, "that is not an allocation");
  char* first = static_cast<char*>(address) - kFence;
  ASAN_UNPOISON_MEMORY_REGION(first, footprint(found->second));
  madvise(first, footprint(found->second), MADV_DONTNEED);
  h.used -= found->second;
  h.live.erase(found);
  if (h.live.empty()) h.top = 0;
}

size_t in_use() { return heap().used; }

void reserve(const void* address, size_t bytes) {
  heap().reserved[static_cast<const char*>(address)] = bytes;
}

void end_reservation(const void* address) {
  if (!address) heap().reserved.clear();
  heap().reserved.erase(static_cast<const char*>(address));
}

bool holds(const void* address, size_t bytes) {
  const auto start = reinterpret_cast<uintptr_t>(address);
  for (const auto& [first, size] : heap().reserved) {
    const auto other = reinterpret_cast<uintptr_t>(first);
    require(start >= other + size || start + std::max<size_t>(bytes, 1) <= other,
            cudaErrorIllegalAddress, "a buffer is used before the event of its transfer");
  }
  auto after = heap().live.upper_bound(static_cast<const char*>(address));
  if (after == heap().live.begin()) return false;
  const auto& [first, size] = *--after;
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(first);
  return offset <= size && bytes <= size - offset;
}

void check_pointers(const void* argument, size_t bytes) {
  for (size_t at = 0; at + sizeof(void*) <= bytes; at += sizeof(void*)) {
    const void* word = nullptr;
    std::memcpy(static_cast<void*>(&word), static_cast<const char*>(argument) + at, sizeof word);
    // A position-independent program maps nothing below this, apart from a sanitizer's shadow.
    const auto address = reinterpret_cast<uintptr_t>(word);
    require(address < uintptr_t{0x5000} << 32 || holds(word, 0) || !is_mapped(address),
            cudaErrorIllegalAddress, "a kernel was given a pointer to host memory or freed memory");
  }
}

void with_access(const std::function<void()>& work) {
  struct Access {
    Access() { mprotect(heap().base, heap().top, PROT_READ | PROT_WRITE); }
    ~Access() { mprotect(heap().base, heap().top, PROT_NONE); }
  } const access;
  work();
  for (const auto& [first, bytes] : heap().live) {
    require(is_intact(first - kFence) && is_intact(first + bytes), cudaErrorIllegalAddress,
            "something wrote beyond an allocation");
  }
}

}  // namespace solder::emulator::memory
