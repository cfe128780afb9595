#include "held.h"

#include "solder/passes/serving.h"

namespace solder {
namespace {

constexpr int64_t kAxis = GrowingCache::kAxis;

}  // namespace

Held::Held(Memory memory, size_t bytes, DType dtype, const Ints& sizes)
    : memory_(std::move(memory)),
      bytes_(bytes),
      store_(view_of(memory_.get(), dtype, sizes, memory_)),
      sizes_(sizes) {}

Tensor Held::dense(Executor& pool, Device& device) const {
  if (store_.sizes() == sizes_) return store_;
  const Memory memory = pool.allocate(byte_size(dtype(), sizes_));
  Tensor copy = view_of(memory.get(), dtype(), sizes_, memory);
  copy_rows(copy, device);
  return copy;
}

Held Held::with_capacity(int64_t rows, Executor& pool, Device& device) const {
  Ints sizes = sizes_;
  sizes[kAxis] = rows;
  const Tensor zeros(dtype(), sizes);
  Held roomy(pool.allocate(zeros.byte_size()), zeros.byte_size(), dtype(), sizes);
  if (zeros.byte_size() > 0) device.upload(roomy.memory_.get(), zeros.data(), zeros.byte_size());
  copy_rows(roomy.store_, device);
  roomy.sizes_ = sizes_;
  roomy.capacity_ = rows;
  return roomy;
}

void Held::grow(int64_t rows) { sizes_[kAxis] += rows; }

Held Held::like(const Tensor& tensor, const std::optional<Held>& old, Executor& pool) {
  const size_t bytes = tensor.byte_size();
  if (old && old->memory_ && old->bytes_ >= bytes && old->bytes_ <= 2 * bytes)
    return {old->memory_, old->bytes_, tensor.dtype(), tensor.sizes()};
  const size_t ample = old ? bytes + bytes / 4 : bytes;  // What has grown will grow again.
  return {pool.allocate(ample), ample, tensor.dtype(), tensor.sizes()};
}

void Held::fill(const Tensor& tensor, Device& device) {
  if (tensor.byte_size() > 0) device.copy(memory_.get(), tensor.data(), tensor.byte_size());
}

void Held::copy_rows(Tensor& to, Device& device) const {
  const int64_t matrices = element_count(std::span(sizes_).first(kAxis));
  const size_t bytes = byte_size(dtype(), std::span(sizes_).subspan(kAxis));
  for (int64_t i = 0; bytes > 0 && i < matrices; ++i)
    device.copy(static_cast<char*>(to.mutable_data()) + i * (to.byte_size() / matrices),
                static_cast<const char*>(store_.data()) + i * (store_.byte_size() / matrices),
                bytes);
  device.synchronize();  // The memory of either may go now.
}

}  // namespace solder
