// With -fsanitize=kernel-address, the compiler calls these before each load and store of a kernel.
#include "../emulator/tally.h"

namespace tally = solder::emulator::tally;

// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier): the compiler's names.
#define SOLDER_ACCESSES_OF(bytes)                                                   \
  void __asan_load##bytes##_noabort(void* address) { tally::read(address, bytes); } \
  void __asan_store##bytes##_noabort(void* address) { tally::wrote(address, bytes); }

extern "C" {
SOLDER_ACCESSES_OF(1)
SOLDER_ACCESSES_OF(2)
SOLDER_ACCESSES_OF(4)
SOLDER_ACCESSES_OF(8)
SOLDER_ACCESSES_OF(16)
void __asan_loadN_noabort(void* address, size_t bytes) { tally::read(address, bytes); }
void __asan_storeN_noabort(void* address, size_t bytes) { tally::wrote(address, bytes); }
void __asan_handle_no_return() {}
}
// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier)
