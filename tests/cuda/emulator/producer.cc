// For tests that load the emulated back end: what another library on the same GPU does to an array.
#include <cuda_runtime_api.h>

extern "C" {

void* solder_stand_in_allocate(size_t bytes) {
  void* address = nullptr;
  return cudaMalloc(&address, bytes) == cudaSuccess ? address : nullptr;
}

/// Returns 0 once the write is queued. It happens only before later work on that stream.
int solder_stand_in_write(void* device, const void* host, size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, stream);
}

int solder_stand_in_free(void* address) { return cudaFree(address); }
}
