#include "shards.h"

#include <algorithm>
#include <cstring>

namespace solder {

Shards::Shards(Collective& collective, ShardedState sizes, const Graph& graph,
               ElementReader read_own)
    : collective_(collective), read_own_(std::move(read_own)) {
  for (auto& [name, whole] : sizes)
    arrays_.push_back({name, std::move(whole), graph.find_source(name)->stored()->byte_size()});
}

const Shards::Array* Shards::find(std::string_view name) const {
  const auto found = std::ranges::lower_bound(arrays_, name, std::less(), &Array::name);
  return found != arrays_.end() && found->name == name ? &*found : nullptr;
}

const Ints* Shards::sizes_of(std::string_view name) const {
  const Array* array = find(name);
  return array ? &array->sizes : nullptr;
}

void Shards::on_first(const std::function<void()>& work) {
  collective_.any(false);
  request_ = {};
  if (collective_.rank() != 0) {
    exchange();
    while (request_.count > 0) exchange();
    return;
  }
  std::exception_ptr failure;
  is_served_ = true;
  try {
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  is_served_ = false;
  request_ = {};
  exchange();
  if (failure) std::rethrow_exception(failure);
}

void Shards::read(const std::string& name, void* host, size_t offset, size_t count) {
  constexpr size_t kBlockBytes = 4 << 20;
  const Array& array = *find(name);
  const size_t index = &array - arrays_.data();
  for (const std::byte* end = static_cast<std::byte*>(host) + count; host != end;) {
    if (request_.array != index || offset < request_.offset ||
        offset >= request_.offset + request_.count) {
      request_ = {index, offset,
                  std::min(kBlockBytes, array.part_bytes - offset % array.part_bytes)};
      exchange();
    }
    const std::span there = std::span(block_).subspan(offset - request_.offset);
    const size_t taken = std::min<size_t>(there.size(), end - static_cast<std::byte*>(host));
    host = std::copy_n(there.begin(), taken, static_cast<std::byte*>(host));
    offset += taken;
  }
}

Tensor Shards::whole(const std::string& name, DType dtype) {
  if (!is_served_)
    fail("the model holds '{}', of which each process has a part; give the job an output", name);
  Tensor all(dtype, *sizes_of(name));
  read(name, all.mutable_data(), 0, all.byte_size());
  return all;
}

void Shards::exchange() {
  collective_.tell(std::as_writable_bytes(std::span(&request_, 1)), 0);
  block_.resize(request_.count);
  if (block_.empty()) return;
  const Array& array = arrays_[request_.array];
  const auto owner = static_cast<int>(request_.offset / array.part_bytes);
  if (owner == collective_.rank())
    read_own_(array.name, block_.data(), request_.offset % array.part_bytes, block_.size());
  collective_.tell(block_, owner, 0);
}

}  // namespace solder
