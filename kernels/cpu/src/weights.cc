#include "weights.h"

namespace solder::cpu {

Memory PackedWeights::get(const Tensor& weight, const std::string& layout, size_t bytes,
                          const std::function<void(void*)>& pack) {
  const std::scoped_lock lock(mutex_);
  const std::pair key(weight.data(), layout);
  std::shared_ptr<Packed> packed = known_[key].lock();
  if (!packed) {
    std::erase_if(known_, [](const auto& entry) { return entry.second.expired(); });
    packed = std::make_shared<Packed>(weight, allocate_on_host(bytes));
    pack(packed->memory.get());
    known_[key] = packed;
  }
  return {packed, packed->memory.get()};
}

}  // namespace solder::cpu
