#include <algorithm>
#include <list>

#include "nccl/communicator.h"

namespace solder::cuda {
namespace {

class NcclLink final : public Link {
 public:
  NcclLink(Gpu& gpu, std::shared_ptr<Collective> collective)
      : gpu_(gpu),
        collective_(std::move(collective)),
        communicator_(std::make_unique<Communicator>(gpu, *collective_)),
        names_(collective_->size()) {}

  Transfer transfer(const ExchangeBuffers& exchange) override {
    return gpu_.side_stream().beside([this, exchange](cudaStream_t stream) {
      std::vector<Communicator::Part> parts;
      for (const auto& [from, to, bytes] : exchange.parts)
        parts.push_back({from.get(), to.get(), bytes});
      communicator_->enqueue(exchange.kind, parts, stream);
    });
  }

  void run(uint64_t name, const std::function<Kernel()>& record) override {
    if (!communicator_) throw DeviceFailure("an earlier step has lost the other GPUs");
    gpu_.before_each_wait = [this] {
      collective_->wait_until([this] { return communicator_->is_idle(); });
    };
    try {
      recording_for(name, record)();
      gpu_.wait();
    } catch (...) {
      gpu_.before_each_wait = nullptr;
      recordings_.clear();
      communicator_.reset();
      throw;
    }
    gpu_.before_each_wait = nullptr;
  }

 private:
  struct Recording {
    std::vector<uint64_t> names;  // Of each process's step.
    Kernel run;
  };

  /// NCCL takes graphs that all processes captured together. So where one has a new step, as for a
  /// short batch, all record theirs anew.
  const Kernel& recording_for(uint64_t name, const std::function<Kernel()>& record) {
    constexpr size_t kMostRecordings = 16;
    names_[collective_->rank()] = name;
    collective_->gather(std::as_writable_bytes(std::span(names_)));
    if (const auto found = std::ranges::find(recordings_, names_, &Recording::names);
        found != recordings_.end()) {
      recordings_.splice(recordings_.begin(), recordings_, found);
    } else {
      if (recordings_.size() == kMostRecordings) recordings_.pop_back();
      recordings_.push_front({names_, record()});
    }
    return recordings_.front().run;
  }

  Gpu& gpu_;
  std::shared_ptr<Collective> collective_;
  std::unique_ptr<Communicator> communicator_;
  std::list<Recording> recordings_;  // The last used first. They go before the communicator does.
  std::vector<uint64_t> names_;
};

}  // namespace

std::unique_ptr<Link> make_nccl_link(Gpu& gpu, std::shared_ptr<Collective> collective) {
  return std::make_unique<NcclLink>(gpu, std::move(collective));
}

}  // namespace solder::cuda
