// libFuzzer's entry. SOLDER_FUZZ_TARGET chooses what it feeds.
#include <cstdlib>

#include "fuzz/targets.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  using namespace solder::fuzz;
  static const char* const kName = std::getenv("SOLDER_FUZZ_TARGET");
  static const Target kTarget = target_named(kName ? kName : "model");
  feed(kTarget, {data, size});
  return 0;
}
