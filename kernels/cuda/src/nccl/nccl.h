// The few parts of NCCL 2 that Solder calls. It is loaded on demand, and building needs none of it.
#pragma once

#include <cuda_runtime_api.h>

#include <array>

namespace solder::cuda {

/// The real library's, or the emulator's. Throws if it cannot be had.
void* nccl_function(const char* name);

struct Nccl {
  struct Id {
    std::array<char, 128> bytes;
  };
  using Communicator = void*;
  using Status = int;  ///< 0 is success.
  static constexpr int kBytes = 1, kFloat32 = 7;
  static constexpr int kSum = 0, kMax = 2;

  template <class Function>
  static Function* find(const char* name) {
    return reinterpret_cast<Function*>(nccl_function(name));
  }
  using Reduce = Status(const void*, void*, size_t, int, int, Communicator, cudaStream_t);
  using Gather = Status(const void*, void*, size_t, int, Communicator, cudaStream_t);

  Status (*get_unique_id)(Id*) = find<Status(Id*)>("ncclGetUniqueId");
  Status (*init_rank)(Communicator*, int, Id,
                      int) = find<Status(Communicator*, int, Id, int)>("ncclCommInitRank");
  Status (*abort)(Communicator) = find<Status(Communicator)>("ncclCommAbort");
  Status (*async_error)(Communicator,
                        Status*) = find<Status(Communicator, Status*)>("ncclCommGetAsyncError");
  const char* (*error_string)(Status) = find<const char*(Status)>("ncclGetErrorString");
  Status (*group_start)() = find<Status()>("ncclGroupStart");
  Status (*group_end)() = find<Status()>("ncclGroupEnd");
  Reduce* all_reduce = find<Reduce>("ncclAllReduce");
  Reduce* reduce_scatter = find<Reduce>("ncclReduceScatter");
  Gather* all_gather = find<Gather>("ncclAllGather");
};

}  // namespace solder::cuda
