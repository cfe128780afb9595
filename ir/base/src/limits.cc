#include "solder/ir/limits.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <fstream>

#include "solder/ir/error.h"

namespace solder::limits {
namespace {

size_t find_memory() {
  size_t bytes = 0;
  if (const char* setting = std::getenv("SOLDER_MEMORY_LIMIT")) {
    const std::string_view text = setting;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), bytes);
    if (error != std::errc() || end != text.end())
      fail("SOLDER_MEMORY_LIMIT is a number of bytes, not '{}'", text);
    return bytes;
  }
  const auto physical = static_cast<size_t>(::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE));
  return std::ifstream("/sys/fs/cgroup/memory.max") >> bytes ? std::min(bytes, physical) : physical;
}

}  // namespace

size_t memory() {
  static const size_t kBytes = find_memory();
  return kBytes;
}

void require_memory(size_t bytes) {
  if (bytes > memory()) fail("out of memory: {} bytes are needed, of {} in all", bytes, memory());
}

}  // namespace solder::limits
