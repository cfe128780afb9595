#include "nccl/communicator.h"

#include <algorithm>
#include <future>
#include <thread>

namespace solder::cuda {
namespace {

void refuse_shared_gpus(const Gpu& gpu, Collective& collective) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, gpu.id()), "cudaGetDeviceProperties");
  std::vector<std::array<char, sizeof(cudaUUID_t)>> all(collective.size());
  std::ranges::copy(properties.uuid.bytes, all[collective.rank()].begin());
  collective.gather(std::as_writable_bytes(std::span(all)));
  for (auto later = all.begin(); later != all.end(); ++later) {
    if (const auto first = std::ranges::find(all, *later); first != later) {
      throw DeviceFailure(
          str("ranks {} and {} have the same GPU; start one process for each GPU of a machine",
              first - all.begin(), later - all.begin()));
    }
  }
}

}  // namespace

Communicator::Communicator(const Gpu& gpu, Collective& collective) : gpu_(gpu) {
  refuse_shared_gpus(gpu, collective);
  Nccl::Id id{};
  if (collective.rank() == 0) check(nccl_.get_unique_id(&id), "ncclGetUniqueId");
  collective.tell(std::as_writable_bytes(std::span(id.bytes)), 0);

  // It blocks until all have come, so a thread does it that can be left behind.
  std::packaged_task joining([init_rank = nccl_.init_rank, device = gpu.id(), id,
                              size = collective.size(), rank = collective.rank()] {
    cuda::check(cudaSetDevice(device), "cudaSetDevice");
    Nccl::Communicator handle = nullptr;
    const Nccl::Status status = init_rank(&handle, size, id, rank);
    return std::pair(status, handle);
  });
  auto joined = joining.get_future();
  std::thread(std::move(joining)).detach();
  collective.wait_until(
      [&] { return joined.wait_for(std::chrono::milliseconds(1)) == std::future_status::ready; });
  const auto [status, handle] = joined.get();
  check(status, "ncclCommInitRank");
  handle_ = handle;
  warm_up(collective);
}

Communicator::~Communicator() { nccl_.abort(handle_); }

// Peers connect on first use, which should not be within a capture.
void Communicator::warm_up(Collective& collective) const {
  const size_t each = Device::kAlignment;
  const size_t whole = each * collective.size();
  const Memory memory = Gpu::allocate(2 * whole);
  gpu_.zero(memory.get(), 2 * whole);
  const Part part{memory.get(), static_cast<char*>(memory.get()) + whole, each};
  try {
    for (const auto kind : {Exchange::Kind::sum, Exchange::Kind::scatter, Exchange::Kind::gather})
      enqueue(kind, {&part, 1}, gpu_.stream().handle);
    collective.wait_until([this] { return is_idle(); });
  } catch (...) {
    nccl_.abort(handle_);  // Or freeing the memory would wait for ever.
    throw;
  }
}

void Communicator::enqueue(Exchange::Kind kind, std::span<const Part> parts,
                           cudaStream_t stream) const {
  check(nccl_.group_start(), "ncclGroupStart");
  Nccl::Status status = 0;
  for (const auto& [from, to, bytes] : parts) {
    if (kind == Exchange::Kind::gather) {
      status = nccl_.all_gather(from, to, bytes, Nccl::kBytes, handle_, stream);
    } else {
      status = (kind == Exchange::Kind::scatter ? nccl_.reduce_scatter : nccl_.all_reduce)(
          from, to, bytes / sizeof(float), Nccl::kFloat32,
          kind == Exchange::Kind::max ? Nccl::kMax : Nccl::kSum, handle_, stream);
    }
    if (status != 0) break;
  }
  const Nccl::Status ending = nccl_.group_end();
  check(status != 0 ? status : ending, Exchange{kind}.name());
}

bool Communicator::is_idle() const {
  if (const cudaError_t status = cudaStreamQuery(gpu_.stream().handle);
      status != cudaErrorNotReady) {
    cuda::check(status, "cudaStreamQuery");
    return true;
  }
  Nccl::Status network = 0;
  check(nccl_.async_error(handle_, &network), "ncclCommGetAsyncError");
  check(network, "a call to another GPU");
  return false;
}

void Communicator::check(Nccl::Status status, const char* call) const {
  if (status != 0)
    throw DeviceFailure(str("NCCL: {} failed: {}", call, nccl_.error_string(status)));
}

}  // namespace solder::cuda
