// The command line's small objects come from mimalloc. A large graph is millions of them, and the C
// library's allocator slows as their number grows.
#include <mimalloc.h>

#include <cstdlib>
#include <new>

namespace {

/// Anything larger, such as a weight, goes back to the system once it is freed.
constexpr size_t kLargestSmall = 1 << 20;

/// What loading frees, the passes and saving soon need again.
[[gnu::constructor]] void keep_freed_pages() { mi_option_set(mi_option_purge_delay, -1); }

}  // namespace

void* operator new(size_t bytes) {
  void* address = bytes <= kLargestSmall ? mi_malloc(bytes) : std::malloc(bytes);
  if (!address) throw std::bad_alloc();
  return address;
}

void operator delete(void* address) noexcept {
  mi_is_in_heap_region(address) ? mi_free(address) : std::free(address);
}
void operator delete(void* address, size_t /*bytes*/) noexcept { operator delete(address); }
