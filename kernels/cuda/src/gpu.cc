#include "gpu.h"

#include <algorithm>

namespace solder::cuda {
namespace {

int choose_gpu(const DeviceOptions& options) {
  const int id = options.id;
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    fail("cannot use CUDA: there is no NVIDIA driver, or it is older than CUDA {}.{}",
         CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
  }
  if (status == cudaErrorNoDevice) fail("cannot use CUDA: the driver finds no GPU");
  check(status, "cudaGetDeviceCount");
  if (id < 0 || id >= count)
    fail("cannot use CUDA: there is no GPU {}; the driver finds {}", id, count);
  return (id + options.local_rank) % count;
}

cudaDeviceProp find_gpu(int id) {
  check(cudaSetDevice(id), "cudaSetDevice");
  cudaDeviceProp gpu{};
  check(cudaGetDeviceProperties(&gpu, id), "cudaGetDeviceProperties");
  if (gpu.major < 8) {
    fail("cannot use CUDA: {} has compute capability {}.{}, and Solder needs 8.0",
         std::string(gpu.name), gpu.major, gpu.minor);
  }
  return gpu;
}

}  // namespace

void check(cudaError_t status, const char* call) {
  if (status != cudaSuccess)
    throw DeviceFailure(str("{} failed: {}", call, cudaGetErrorString(status)));
}

void check(cublasStatus_t status, const char* call) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw DeviceFailure(str("{} failed: {}", call, cublasLtGetStatusString(status)));
}

Gpu::Gpu(const DeviceOptions& options)
    : id_(choose_gpu(options)),
      allow_tf32_(options.allow_tf32),
      tunes_(options.tunes),
      model_(GpuModel::of(find_gpu(id_))),
      stream_(make_owned("cudaStreamCreateWithFlags", cudaStreamDestroy, cudaStreamCreateWithFlags,
                         cudaStreamNonBlocking)),
      side_stream_(std::make_unique<SideStream>(stream_.get())),
      blas_(make_owned("cublasLtCreate", cublasLtDestroy, cublasLtCreate)),
      programs_(std::make_unique<Programs>(model_.capability)),
      workspace_(allocate(workspace_bytes())),
      fault_(allocate(sizeof(Fault))) {
  zero(fault_.get(), sizeof(Fault));
  wait();
}

std::vector<Launch> Gpu::list(const Kernel& kernel) {
  std::vector<Launch> launches;
  listing_ = &launches;
  try {
    kernel();
  } catch (...) {
    listing_ = nullptr;
    throw;
  }
  listing_ = nullptr;
  return launches;
}

void Gpu::select() const {
  if (is_on_paper())
    fail("this {} is only on paper, so it can plan a step but not run one", model_.name);
  check(cudaSetDevice(id_), "cudaSetDevice");
}

void Gpu::require_fp8() const {
  if (model_.capability >= 89) return;
  throw DeviceFailure(
      str("FP8 needs compute capability 8.9, and {} has {}.{}; the cpu device computes the same "
          "arithmetic",
          model_.name, model_.capability / 10, model_.capability % 10));
}

Memory Gpu::allocate(size_t bytes) {
  void* address = nullptr;
  const cudaError_t status = cudaMalloc(&address, std::max<size_t>(bytes, 1));
  if (status == cudaErrorMemoryAllocation)
    throw DeviceFailure(str("out of GPU memory: cannot allocate {} bytes", bytes));
  check(status, "cudaMalloc");
  return {address, cudaFree};
}

void Gpu::copy(void* to, const void* from, size_t bytes, cudaMemcpyKind direction) const {
  if (bytes == 0) return;
  if (listing_) return listing_->push_back({"memcpy", 2 * static_cast<int64_t>(bytes)});
  check(cudaMemcpyAsync(to, from, bytes, direction, stream_.get()), "cudaMemcpyAsync");
}

void Gpu::zero(void* address, size_t bytes) const {
  if (bytes == 0) return;
  if (listing_) return listing_->push_back({"memset", static_cast<int64_t>(bytes)});
  check(cudaMemsetAsync(address, 0, bytes, stream_.get()), "cudaMemsetAsync");
}

void Gpu::wait() const {
  if (before_each_wait) before_each_wait();
  check(cudaStreamSynchronize(stream_.get()), "cudaStreamSynchronize");
}

FaultSite Gpu::fault_site(const Node& node) {
  const auto site = sites_.try_emplace(to_string(node), sites_.size() + 1).first;
  return {static_cast<Fault*>(fault_.get()), site->second};
}

void Gpu::check_faults() const {
  Fault fault;
  if (!sites_.empty()) copy(&fault, fault_.get(), sizeof fault, cudaMemcpyDeviceToHost);
  wait();
  if (fault.site == 0) return;
  zero(fault_.get(), sizeof fault);
  wait();
  const std::string& node =
      std::ranges::find(sites_, fault.site, &decltype(sites_)::value_type::second)->first;
  if (fault.kind == Fault::Kind::division) fail("{}: integer division by zero", node);
  fail("{}: index {} is out of range for size {}", node, fault.index, fault.size);
}

bool has_common_numbers(const Node& node) {
  const auto fits = [](const Value* value) {
    return !value || (is_numeric(value->dtype()) && value->dtype() != DType::uint64);
  };
  return std::ranges::all_of(node.inputs(), fits) && std::ranges::all_of(node.outputs(), fits);
}

}  // namespace solder::cuda
