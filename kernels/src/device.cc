#include "solder/kernels/device.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "solder/ir/limits.h"

namespace solder {

Memory allocate_on_host(size_t bytes) {
  limits::require_memory(bytes);
  // Matrix products walk far apart in memory, and with small pages would miss the TLB.
  constexpr size_t kHugePage = 2 << 20;
  const bool is_huge = bytes >= kHugePage;
  void* address = nullptr;
  if (posix_memalign(&address, is_huge ? kHugePage : Device::kAlignment,
                     std::max<size_t>(bytes, 1)) != 0) {
    fail("out of memory: cannot allocate {} bytes", bytes);
  }
#ifdef MADV_HUGEPAGE
  if (is_huge) madvise(address, bytes, MADV_HUGEPAGE);
#endif
  return {address, std::free};
}

Memory Device::constant(const Tensor& tensor) {
  const auto owner = std::make_shared<Tensor>(tensor);
  return {owner, owner->mutable_data()};
}

void Device::upload(void* device, const void* host, size_t bytes) {
  std::memcpy(device, host, bytes);
}
void Device::download(void* host, const void* device, size_t bytes) {
  std::memcpy(host, device, bytes);
}
void Device::copy(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }

Kernel Device::record(std::vector<Kernel> kernels) { return in_sequence(std::move(kernels)); }

}  // namespace solder
