#include "solder/kernels/device.h"

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>

#include "solder/ir/limits.h"
#include "solder/kernels/layout.h"
#include "solder/kernels/link.h"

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

std::unique_ptr<Link> Device::link(std::shared_ptr<Collective> collective) {
  return link_on_host(std::move(collective));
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

Kernel Device::move(const Move& move, int64_t width, Buffer<const char> x, Buffer<char> y) {
  return [=, this, bytes = element_count(move.loops.sizes) * width] {
    if (bytes > 0) copy(y.get() + move.to * width, x.get() + move.from * width, bytes);
  };
}

std::vector<double> Device::run_timed(const std::vector<Kernel>& kernels) {
  const auto start = std::chrono::steady_clock::now();
  std::vector<double> marks = {0};
  for (const Kernel& kernel : kernels) {
    kernel();
    marks.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return marks;
}

// Plain loops on one core.
double Device::estimate_seconds(const Launch& launch) const {
  return std::max(launch.flops / 0.5e9, static_cast<double>(launch.bytes) / 0.5e9);
}

const char* to_string(Launch::Kind kind) {
  switch (kind) {
    case Launch::Kind::product: return "product";
    case Launch::Kind::attention: return "attention";
    case Launch::Kind::convolution: return "convolution";
    case Launch::Kind::generated: return "generated";
    case Launch::Kind::collective: return "collective";
    case Launch::Kind::host: return "host";
    case Launch::Kind::other: break;
  }
  return "other";
}

Kernel Device::record(std::vector<Kernel> kernels) { return in_sequence(std::move(kernels)); }

}  // namespace solder
