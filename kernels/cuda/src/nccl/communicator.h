#pragma once

#include "gpu.h"
#include "nccl/nccl.h"

namespace solder::cuda {

/// This GPU's place among those of all processes.
class Communicator {
 public:
  struct Part {
    const void* from;
    void* to;
    size_t bytes;  ///< Of the smaller of the two.
  };

  /// All processes make theirs together. Throws if two of them have one GPU.
  Communicator(const Gpu& gpu, Collective& collective);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  /// It ends any call that is stuck. The graphs that have its calls must be gone by then.
  ~Communicator();

  void enqueue(Exchange::Kind kind, std::span<const Part> parts, cudaStream_t stream) const;
  /// Whether the GPU has done all its work. Throws if the network has failed.
  bool is_idle() const;

 private:
  void check(Nccl::Status status, const char* call) const;
  void warm_up(Collective& collective) const;

  const Gpu& gpu_;
  Nccl nccl_;
  Nccl::Communicator handle_ = nullptr;
};

}  // namespace solder::cuda
