// Counting what really runs, for the tests that hold a plan to it.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace solder::emulator {

struct CountedLaunch {
  int64_t bytes = 0;    ///< Of device memory: each that it read, and each that it wrote.
  int64_t threads = 0;  ///< 0 unless it is one of our kernels.
};

/// The launches, library calls, copies on the device and fills that run during `work`. A kernel's
/// bytes count only if it was compiled to report its accesses.
std::vector<CountedLaunch> count_launches(const std::function<void()>& work);

namespace tally {

bool is_counting();
void begin_launch(int64_t threads = 0);
void read(const void* address, size_t bytes);
void wrote(const void* address, size_t bytes);

}  // namespace tally
}  // namespace solder::emulator
