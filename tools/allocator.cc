// The command line's small objects come from mimalloc. A large graph is millions of them, and the C
// library's allocator slows as their number grows.
#include <mimalloc.h>

#include <new>

void* operator new(size_t bytes) {
  void* address = mi_malloc(bytes);
  if (!address) throw std::bad_alloc();
  return address;
}

void operator delete(void* address) noexcept { mi_free(address); }
void operator delete(void* address, size_t /*bytes*/) noexcept { mi_free(address); }
