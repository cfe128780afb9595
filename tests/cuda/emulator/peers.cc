// MPI is not linked: the job has loaded it by now, and the bundle's hosts need not have it.
#include "peers.h"

#include <dlfcn.h>

#include <cstring>

#include "emulator.h"

namespace solder::emulator {
namespace {

/// Open MPI's handles are the addresses of its symbols.
template <class T = void>
T* in_mpi(const char* name) {
  void* symbol = dlsym(RTLD_DEFAULT, name);
  require(symbol != nullptr, cudaErrorNotSupported, "several emulated GPUs need Open MPI");
  return reinterpret_cast<T*>(symbol);
}

}  // namespace

struct Gathering::Request {
  std::vector<char> own;
  void* handle = nullptr;
};

Gathering::Gathering(const void* own, size_t bytes, int processes)
    : bytes_(bytes), all_(bytes * processes) {
  std::memcpy(all_.data(), own, bytes);
  if (processes == 1) return;
  request_ = std::make_shared<Request>(std::vector(all_.data(), all_.data() + bytes));
  const auto count = static_cast<int>(bytes);
  void* const type = in_mpi("ompi_mpi_byte");
  in_mpi<int(const void*, int, void*, void*, int, void*, void*, void**)>("MPI_Iallgather")(
      request_->own.data(), count, type, all_.data(), count, type, in_mpi("ompi_mpi_comm_world"),
      &request_->handle);
}

bool Gathering::is_done() {
  int is_done = 1;
  if (request_) in_mpi<int(void**, int*, void*)>("MPI_Test")(&request_->handle, &is_done, nullptr);
  return is_done != 0;
}

}  // namespace solder::emulator
