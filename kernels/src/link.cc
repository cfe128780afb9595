#include "solder/kernels/link.h"

#include <algorithm>
#include <cstring>

namespace solder {
namespace {

class HostLink final : public Link {
 public:
  explicit HostLink(std::shared_ptr<Collective> collective) : collective_(std::move(collective)) {}

  Transfer transfer(const ExchangeBuffers& exchange) override {
    return {[this, exchange] {
      for (const auto& [from, to, bytes] : exchange.parts)
        perform(exchange.kind, from.get(), to.get(), bytes);
    }};
  }

  void run(uint64_t name, const std::function<Kernel()>& record) override {
    if (!last_ || name != last_name_) last_ = record();
    last_name_ = name;
    last_();
  }

 private:
  void perform(Exchange::Kind kind, const std::byte* from, std::byte* to, size_t bytes) {
    const size_t processes = collective_->size();
    const std::span given(reinterpret_cast<const float*>(from), bytes / sizeof(float));
    const std::span result(reinterpret_cast<float*>(to), given.size());
    switch (kind) {
      case Exchange::Kind::sum:
        if (from != to) std::memcpy(to, from, bytes);
        return collective_->sum(result);
      case Exchange::Kind::max: return find_largest(given, result);
      case Exchange::Kind::scatter:
        return collective_->sum_parts({given.data(), processes * given.size()}, result);
      case Exchange::Kind::gather:
        std::memcpy(to + collective_->rank() * bytes, from, bytes);
        return collective_->gather({to, processes * bytes});
    }
  }

  void find_largest(std::span<const float> own, std::span<float> largest) {
    everyones_.resize(collective_->size() * own.size());
    std::ranges::copy(own, &everyones_[collective_->rank() * own.size()]);
    collective_->gather(std::as_writable_bytes(std::span(everyones_)));
    for (size_t i = 0; i < everyones_.size(); ++i) {
      float& result = largest[i % own.size()];
      result = i < own.size() ? everyones_[i] : std::max(result, everyones_[i]);
    }
  }

  std::shared_ptr<Collective> collective_;
  std::vector<float> everyones_;
  Kernel last_;
  uint64_t last_name_ = 0;
};

}  // namespace

ExchangeBuffers ExchangeBuffers::of(KernelContext& context) {
  const auto bytes_in = [](const Type& type) { return byte_size(type.dtype, type.sizes()); };
  ExchangeBuffers buffers{Exchange::of(context.node()).kind};
  for (size_t slot = 0; slot < context.node().outputs().size(); ++slot) {
    const size_t given = bytes_in(context.input_type(slot + 1));
    const size_t result = bytes_in(context.output_type(slot));
    buffers.parts.push_back({context.input<std::byte>(slot + 1), context.output<std::byte>(slot),
                             std::min(given, result)});
    if (given == result && buffers.kind != Exchange::Kind::gather)
      context.allow_in_place(slot, slot + 1);
  }
  return buffers;
}

std::unique_ptr<Link> link_on_host(std::shared_ptr<Collective> collective) {
  return std::make_unique<HostLink>(std::move(collective));
}

}  // namespace solder
