// A strict stand-in for the CUDA runtime. Nothing runs until the host waits for it.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <utility>
#include <vector>

#include "emulator.h"
#include "simt.h"
#include "tally.h"

namespace solder::emulator {
namespace {

std::string reason;
std::map<const void*, size_t> granted_bytes;  // Of dynamic shared memory, by kernel.

int number(const std::string& name, int otherwise) {
  return setting(name).empty() ? otherwise : std::stoi(std::string(setting(name)));
}

size_t most_shared_bytes() {
  return (capability() == 90 ? 227 : (capability() == 80 ? 163 : 99)) << 10;
}

/// By default, as many as `mpirun` has started processes on this machine.
int gpu_count() {
  const char* processes = std::getenv("OMPI_COMM_WORLD_LOCAL_SIZE");
  return number("GPUS", processes ? std::stoi(processes) : 1);
}

void require_gpu(int device) {
  require(device >= 0 && device < gpu_count(), cudaErrorInvalidDevice, "there is no such device");
}

void require_side(const void* address, size_t bytes, bool on_device) {
  require(address && (on_device ? memory::holds(address, bytes) : !memory::holds(address, 0)),
          cudaErrorInvalidValue, "a pointer is on the wrong side, or its range is too long");
}

}  // namespace

int answer(std::string_view name, int planted, const std::function<void()>& body) {
  try {
    require(setting("FAULT") != name, planted, "a planted fault");
    body();
    return 0;
  } catch (const Refusal& refusal) {
    reason = refusal.reason;
    return refusal.status;
  }
}

const char* last_reason() { return reason.c_str(); }

int capability() { return number("CAPABILITY", 90); }

std::string_view setting(const std::string& name) {
  const char* value = std::getenv(("SOLDER_EMULATED_" + name).c_str());
  return value ? value : "";
}

cudaError_t call(std::string_view name, const std::function<void()>& body) {
  return static_cast<cudaError_t>(answer(name, cudaErrorUnknown, body));
}

cudaError_t launch_kernel(const KernelCall& kernel, dim3 grid, dim3 block, size_t shared_bytes,
                          cudaStream_t stream) {
  return call("cudaLaunchKernel", [&] {
    const auto within = [](uint64_t size, uint64_t most) { return size >= 1 && size <= most; };
    require(within(grid.x, INT32_MAX) && within(grid.y, 65535) && within(grid.z, 65535) &&
                within(block.x, 1024) && within(block.y, 1024) && within(block.z, 64) &&
                within(uint64_t{block.x} * block.y * block.z, 1024),
            cudaErrorInvalidConfiguration, "the grid or the block is beyond the limits");
    require(kernel.bytes <= 32764, cudaErrorInvalidValue, "the argument is too large");
    require(
        shared_bytes <=
            std::max<size_t>(48 << 10, granted_bytes[reinterpret_cast<const void*>(kernel.kernel)]),
        cudaErrorInvalidValue, "the kernel has not asked for so much shared memory");
    const auto* first = static_cast<const char*>(kernel.argument);
    enqueue(stream, [=, frozen = std::vector<char>(first, first + kernel.bytes)] {
      memory::check_pointers(frozen.data(), frozen.size());
      tally::begin_launch(int64_t{grid.x} * grid.y * grid.z * block.x * block.y * block.z);
      run_grid(grid, block, shared_bytes, [&] { kernel.run(kernel.kernel, frozen.data()); });
    });
  });
}

}  // namespace solder::emulator

using namespace solder::emulator;

const char* cudaGetErrorString(cudaError_t /*error*/) { return last_reason(); }

cudaError_t cudaGetDeviceCount(int* count) {
  return call(__func__, [&] {
    require(setting("FAULT") != "no_driver", cudaErrorInsufficientDriver, "the driver is too old");
    require(setting("FAULT") != "no_device", cudaErrorNoDevice,
            "no CUDA-capable device is detected");
    *count = gpu_count();
  });
}

cudaError_t cudaSetDevice(int device) {
  return call(__func__, [&] { require_gpu(device); });
}

cudaError_t cudaDriverGetVersion(int* version) {
  return call(__func__, [&] { *version = setting("FAULT") == "no_driver" ? 0 : CUDART_VERSION; });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return call(__func__, [&] {
    require_gpu(device);
    // So few multiprocessors that small tests make the kernels loop over their grids.
    *properties = {.name = "emulator",
                   .major = capability() / 10,
                   .minor = capability() % 10,
                   .multiProcessorCount = number("MULTIPROCESSORS", 1)};
    properties->uuid.bytes[0] = static_cast<char>(device);
    properties->sharedMemPerBlockOptin = most_shared_bytes();
  });
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  return call(__func__, [&] {
    require(attribute == cudaFuncAttributeMaxDynamicSharedMemorySize &&
                std::cmp_less_equal(value, most_shared_bytes()),
            cudaErrorInvalidValue, "a block cannot have so much shared memory");
    granted_bytes[kernel] = value;
  });
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  return call(__func__, [&] {
    forbid_during_capture();
    *address = bytes == 0 ? nullptr : memory::allocate(bytes);
  });
}

cudaError_t cudaFree(void* address) {
  return call(__func__, [&] {
    forbid_during_capture();
    if (address) memory::release(address);
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return call(__func__, [&] {
    require(kind != cudaMemcpyDefault, cudaErrorNotSupported, "the direction must be given");
    if (bytes == 0) return;
    enqueue(stream, [=] {
      require_side(to, bytes, kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice);
      require_side(from, bytes, kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice);
      const auto [low, high] =
          std::minmax({reinterpret_cast<uintptr_t>(to), reinterpret_cast<uintptr_t>(from)});
      require(high - low >= bytes, cudaErrorInvalidValue, "the ranges of a copy overlap");
      std::memcpy(to, from, bytes);
      if (kind != cudaMemcpyDeviceToDevice) return;
      tally::begin_launch();
      tally::read(from, bytes);
      tally::wrote(to, bytes);
    });
  });
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t stream) {
  return call(__func__, [&] {
    if (bytes == 0) return;
    enqueue(stream, [=] {
      require_side(address, bytes, true);
      std::memset(address, value, bytes);
      tally::begin_launch();
      tally::wrote(address, bytes);
    });
  });
}
