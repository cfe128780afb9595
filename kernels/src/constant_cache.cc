#include "solder/kernels/constant_cache.h"

namespace solder {

Memory ConstantCache::get(const Tensor& constant, const std::string& form,
                          const std::function<Memory()>& make) {
  const std::scoped_lock lock(mutex_);
  if (known_.size() >= sweep_at_) {
    std::erase_if(known_, [](const auto& known) { return known.second.expired(); });
    sweep_at_ = 2 * known_.size() + 64;
  }
  std::weak_ptr<Entry>& known = known_[{constant.data(), form}];
  std::shared_ptr<Entry> entry = known.lock();
  if (!entry) known = entry = std::make_shared<Entry>(constant, make());
  return {entry, entry->memory.get()};
}

}  // namespace solder
