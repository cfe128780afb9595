// A strict stand-in for the CUDA runtime. Nothing runs until the host waits for it.
#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "emulator.h"
#include "simt.h"
#include "tally.h"

using Work = std::vector<std::function<void()>>;

// NOLINTBEGIN(readability-identifier-naming): the header names these types and functions.
struct CUstream_st {
  Work queued;
  std::optional<Work> captured;
  bool capture_is_invalid = false;
};
struct CUevent_st {
  std::optional<std::chrono::steady_clock::time_point> reached;
};
struct CUgraph_st {
  Work work;
};
struct CUgraphExec_st {
  std::shared_ptr<const Work> work;
};
// NOLINTEND(readability-identifier-naming)

namespace solder::emulator {
namespace {

std::string reason;
std::set<cudaStream_t> streams;
std::map<const void*, size_t> granted_bytes;  // Of dynamic shared memory, by kernel.

cudaError_t call(std::string_view name, const std::function<void()>& body) {
  return static_cast<cudaError_t>(answer(name, cudaErrorUnknown, body));
}

CUstream_st& stream_at(cudaStream_t stream) {
  require(stream != nullptr, cudaErrorNotSupported, "the default stream is not emulated");
  require(streams.contains(stream), cudaErrorInvalidResourceHandle, "that is not a stream");
  return *stream;
}

void forbid_during_capture() {
  if (!is_capturing()) return;
  for (cudaStream_t stream : streams) stream->capture_is_invalid = stream->captured.has_value();
  throw Refusal{cudaErrorStreamCaptureUnsupported, "not permitted while a stream is capturing"};
}

void drain(CUstream_st& stream) {
  if (stream.queued.empty()) return;
  memory::with_access([queued = std::exchange(stream.queued, {})] {
    for (const auto& work : queued) work();
  });
}

int number(const std::string& name, int otherwise) {
  return setting(name).empty() ? otherwise : std::stoi(std::string(setting(name)));
}

size_t most_shared_bytes() {
  return (capability() == 90 ? 227 : (capability() == 80 ? 163 : 99)) << 10;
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

void enqueue(cudaStream_t stream, std::function<void()> work) {
  CUstream_st& s = stream_at(stream);
  require(!s.capture_is_invalid, cudaErrorStreamCaptureInvalidated, "the capture is invalid");
  (s.captured ? *s.captured : s.queued).push_back(std::move(work));
}

bool is_capturing() {
  return std::ranges::any_of(streams, [](cudaStream_t s) { return s->captured.has_value(); });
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
    *count = 1;
  });
}

cudaError_t cudaSetDevice(int device) {
  return call(__func__,
              [&] { require(device == 0, cudaErrorInvalidDevice, "there is one device"); });
}

cudaError_t cudaDriverGetVersion(int* version) {
  return call(__func__, [&] { *version = setting("FAULT") == "no_driver" ? 0 : CUDART_VERSION; });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return call(__func__, [&] {
    require(device == 0, cudaErrorInvalidDevice, "there is one device");
    // So few multiprocessors that small tests make the kernels loop over their grids.
    *properties = {.name = "emulator",
                   .major = capability() / 10,
                   .minor = capability() % 10,
                   .multiProcessorCount = number("MULTIPROCESSORS", 1)};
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

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  return call(__func__, [&] { streams.insert(*stream = new CUstream_st); });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return call(__func__, [&] {
    const std::unique_ptr<CUstream_st> owner(&stream_at(stream));
    streams.erase(stream);
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return call(__func__, [&] {
    forbid_during_capture();
    drain(stream_at(stream));
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return call(__func__, [&] {
    require(flags == cudaEventDefault, cudaErrorNotSupported, "only timed events are emulated");
    *event = new CUevent_st;
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return call(__func__, [&] { delete event; });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return call(__func__, [&] {
    const bool is_external = flags == cudaEventRecordExternal;
    require(is_capturing() || !is_external, cudaErrorIllegalState,
            "an external event needs a capture");
    // Any other that is captured only orders the graph's nodes.
    if (is_capturing() && !is_external) return;
    enqueue(stream, [event] { event->reached = std::chrono::steady_clock::now(); });
  });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return call(__func__, [&] {
    require(start->reached && end->reached, cudaErrorNotReady, "an event has not been reached");
    *milliseconds =
        std::chrono::duration<float, std::milli>(*end->reached - *start->reached).count();
  });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  return call(__func__, [&] {
    require(!stream_at(stream).captured, cudaErrorIllegalState, "the stream is capturing already");
    stream->captured.emplace();
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return call(__func__, [&] {
    *graph = nullptr;
    std::optional<Work> work = std::exchange(stream_at(stream).captured, std::nullopt);
    require(work.has_value(), cudaErrorIllegalState, "the stream is not capturing");
    require(!std::exchange(stream->capture_is_invalid, false), cudaErrorStreamCaptureInvalidated,
            "the capture is invalid");
    *graph = new CUgraph_st{std::move(*work)};
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return call(__func__, [&] { delete graph; });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  return call(__func__, [&] {
    require(graph != nullptr, cudaErrorInvalidValue, "there is no graph");
    *executable = new CUgraphExec_st{std::make_shared<Work>(graph->work)};
  });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return call(__func__, [&] { delete executable; });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return call(__func__, [&] {
    forbid_during_capture();
    enqueue(stream, [all = executable->work] {
      for (const auto& work : *all) work();
    });
  });
}
