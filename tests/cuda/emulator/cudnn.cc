// The stand-in for cuDNN. The real library checks and plans each graph, for an H100 that is only
// described to it, so it refuses what it would refuse there. Only running a plan is emulated.
#include "cudnn_objects.h"

#include <sanitizer/lsan_interface.h>

#include <cstring>

#include "convolution/cudnn.h"
#include "emulator.h"
#include "loading.h"
#include "tally.h"

namespace solder::emulator {
namespace {

#define REAL(name) reinterpret_cast<decltype(&(name))>(cuda::kCudnnLibrary.function(#name))

constexpr char kH100[] =
    R"({"deviceVer":900, "multiProcessorCount":132, "warpSize":32, )"
    R"("maxSharedMemoryPerBlock":49152, "maxSharedMemoryPerBlockOptin":232448, )"
    R"("reservedSharedMemoryPerBlock":1024, "maxRegistersPerSM":65536, "maxCtasPerSM":32, )"
    R"("maxThreadsPerBlock":1024, "maxThreadsPerSM":2048, "regsPerBlock":65536, )"
    R"("totalGlobalMem":85000000000, "smClockRateKHz":1980000, "l2CacheSize":52428800, )"
    R"("maxBlockSize":[1024,1024,64], "memClockRateKHz":2619000, )"
    R"("maxGridSize":[2147483647,65535,65535], "supportCoopLaunch":1, "pciDeviceId":0, )"
    R"("isTccDriver":0, "cudaDeviceId":0, "driverVer":13000, "deviceName":"NVIDIA H100 80GB )"
    R"(HBM3"})";

struct Session {
  cudaStream_t stream = nullptr;
};

using Objects = std::map<cudnnBackendDescriptor_t, std::shared_ptr<Described>>;
Objects& described() {
  static auto* const kAll = new Objects;  // Static devices outlive any other.
  return *kAll;
}

cudnnStatus_t name_the_gpu(cudnnBackendDescriptor_t object, cudnnBackendAttributeName_t name) {
  static const cudnnBackendDescriptor_t kGpu = [] {
    cudnnBackendDescriptor_t gpu = nullptr;
    REAL(cudnnBackendCreateDescriptor)(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &gpu);
    REAL(cudnnBackendSetAttribute)(gpu, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR,
                                   sizeof kH100, kH100);
    REAL(cudnnBackendFinalize)(gpu);
    return gpu;
  }();
  return REAL(cudnnBackendSetAttribute)(object, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
                                        static_cast<const void*>(&kGpu));
}

/// With no GPU, the real library leaks each cuBLASLt handle that it fails to open.
template <class Function, class... Arguments>
cudnnStatus_t ignoring_leaks(Function function, Arguments... arguments) {
#ifdef __SANITIZE_ADDRESS__
  const __lsan::ScopedDisabler unchecked;
#endif
  return function(arguments...);
}

cudnnStatus_t cudnn_call(std::string_view name, const std::function<void()>& body) {
  return static_cast<cudnnStatus_t>(answer(name, CUDNN_STATUS_INTERNAL_ERROR, body));
}

cudnnStatus_t open_session(cudnnHandle_t* handle) {
  return cudnn_call("cudnnCreate", [&] { *handle = reinterpret_cast<cudnnHandle_t>(new Session); });
}
cudnnStatus_t close_session(cudnnHandle_t handle) {
  delete reinterpret_cast<Session*>(handle);
  return CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t set_stream(cudnnHandle_t handle, cudaStream_t stream) {
  return cudnn_call("cudnnSetStream", [&] { reinterpret_cast<Session*>(handle)->stream = stream; });
}

cudnnStatus_t create_object(cudnnBackendDescriptorType_t kind, cudnnBackendDescriptor_t* object) {
  static const auto kReal = REAL(cudnnBackendCreateDescriptor);
  const cudnnStatus_t status = kReal(kind, object);
  if (status != CUDNN_STATUS_SUCCESS) return status;
  described()[*object] = std::make_shared<Described>(kind);
  return kind == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR
             ? name_the_gpu(*object, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP)
             : status;
}
cudnnStatus_t destroy_object(cudnnBackendDescriptor_t object) {
  static const auto kReal = REAL(cudnnBackendDestroyDescriptor);
  described().erase(object);
  return kReal(object);
}

cudnnStatus_t set_attribute(cudnnBackendDescriptor_t object, cudnnBackendAttributeName_t name,
                            cudnnBackendAttributeType_t type, int64_t count, const void* values) {
  if (name == CUDNN_ATTR_OPERATIONGRAPH_HANDLE) return CUDNN_STATUS_SUCCESS;
  if (name == CUDNN_ATTR_EXECUTION_PLAN_HANDLE)
    return name_the_gpu(object, CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP);
  Described& own = *described().at(object);
  for (int64_t i = 0; i < count; ++i) {
    if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
      own.links[name].push_back(
          described().at(static_cast<const cudnnBackendDescriptor_t*>(values)[i]));
    } else if (type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_VOID_PTR) {
      std::memcpy(&own.numbers[name].emplace_back(), static_cast<const int64_t*>(values) + i,
                  sizeof(int64_t));
    } else if (type == CUDNN_TYPE_BOOLEAN) {
      own.numbers[name].push_back(static_cast<const bool*>(values)[i] ? 1 : 0);
    } else {
      int32_t word = 0;  // An enum, or the bits of a float.
      std::memcpy(&word, static_cast<const int32_t*>(values) + i, sizeof word);
      own.numbers[name].push_back(word);
    }
  }
  static const auto kReal = REAL(cudnnBackendSetAttribute);
  return kReal(object, name, type, count, values);
}

cudnnStatus_t get_attribute(cudnnBackendDescriptor_t object, cudnnBackendAttributeName_t name,
                            cudnnBackendAttributeType_t type, int64_t room, int64_t* count,
                            void* values) {
  for (int64_t i = 0; name == CUDNN_ATTR_ENGINEHEUR_RESULTS && i < room; ++i)
    described().at(static_cast<cudnnBackendDescriptor_t*>(values)[i])->links =
        described().at(object)->links;
  static const auto kReal = REAL(cudnnBackendGetAttribute);
  return ignoring_leaks(kReal, object, name, type, room, count, values);
}

cudnnStatus_t finalize_object(cudnnBackendDescriptor_t object) {
  static const auto kReal = REAL(cudnnBackendFinalize);
  return ignoring_leaks(kReal, object);
}

cudnnStatus_t execute_plan(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                           cudnnBackendDescriptor_t pack) {
  return cudnn_call("cudnnBackendExecute", [&] {
    const Described& operands = *described().at(pack);
    const auto address = [](int64_t bits) { return std::bit_cast<void*>(bits); };
    std::map<int64_t, void*> addresses;
    for (const int64_t id : operands.numbers.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS)) {
      void* own =
          address(operands.numbers.at(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS).at(addresses.size()));
      addresses[id] = own;
    }
    int64_t bytes = 0;
    int64_t count = 0;
    get_attribute(plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &count,
                  &bytes);
    void* workspace = address(operands.number(CUDNN_ATTR_VARIANT_PACK_WORKSPACE));
    enqueue(reinterpret_cast<Session*>(handle)->stream,
            [=, choice = described().at(plan)->link(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG)] {
              require(memory::holds(workspace, bytes), cudaErrorIllegalAddress,
                      "a convolution's workspace is too small");
              std::memset(workspace, 0xff, bytes);
              tally::begin_launch();
              compute_graph(choice.link(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH), addresses);
            });
  });
}

template <class Function>
void* erased(Function* function) {
  return reinterpret_cast<void*>(function);
}

}  // namespace
}  // namespace solder::emulator

void* solder::cuda::cudnn_function(const char* name) {
  using namespace solder::emulator;
  void* real = kCudnnLibrary.function(name);
  const std::map<std::string_view, void*> stand_ins = {
      {"cudnnCreate", erased(open_session)},
      {"cudnnDestroy", erased(close_session)},
      {"cudnnSetStream", erased(set_stream)},
      {"cudnnBackendCreateDescriptor", erased(create_object)},
      {"cudnnBackendDestroyDescriptor", erased(destroy_object)},
      {"cudnnBackendSetAttribute", erased(set_attribute)},
      {"cudnnBackendGetAttribute", erased(get_attribute)},
      {"cudnnBackendFinalize", erased(finalize_object)},
      {"cudnnBackendExecute", erased(execute_plan)}};
  return stand_ins.contains(name) ? stand_ins.at(name) : real;
}
