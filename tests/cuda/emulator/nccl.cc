// A strict stand-in for NCCL, over MPI. It refuses calls that differ between the ranks or were not
// captured together, and memory that is touched while a call may be using it.
#include "nccl/nccl.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "emulator.h"
#include "peers.h"

#if __has_include(<nccl.h>)
#include <nccl.h>
static_assert(sizeof(solder::cuda::Nccl::Id) == sizeof(ncclUniqueId));
static_assert(solder::cuda::Nccl::kBytes == ncclUint8 &&
              solder::cuda::Nccl::kFloat32 == ncclFloat32);
static_assert(solder::cuda::Nccl::kSum == ncclSum && solder::cuda::Nccl::kMax == ncclMax);
#endif

namespace solder::emulator {
namespace {

using cuda::Nccl;
constexpr int kInvalidUsage = 5, kRemoteError = 6;
constexpr char kIdByte = 0x5d;

struct Team {
  int rank, size;
  uint64_t calls = 0;
  bool is_stuck = false;
};
using SharedTeam = std::shared_ptr<Team>;  // Each call that a graph holds has a share of it.

class Call {
 public:
  enum class Kind : uint8_t { sum, max, scatter, gather };

  Call(SharedTeam team, Kind kind, const void* from, void* to, size_t bytes)
      : team_(std::move(team)),
        kind_(kind),
        from_(from),
        to_(to),
        number_(team_->calls++),
        given_(bytes * (kind == Kind::scatter ? team_->size : 1)),
        result_bytes_(bytes * (kind == Kind::gather ? team_->size : 1)) {}

  void begin() {
    require(memory::holds(from_, given_) && memory::holds(to_, result_bytes_),
            cudaErrorIllegalAddress, "NCCL was given a range that is not in device memory");
    own_.assign(static_cast<const char*>(from_), static_cast<const char*>(from_) + given_);
    std::memset(to_, kPoison, result_bytes_);
    memory::reserve(to_, result_bytes_);
    gathering_.reset();
    is_matched_ = false;
  }

  bool end() {
    if (setting("FAULT") == "network" && number_ > 3) team_->is_stuck = true;
    if (team_->is_stuck) return false;
    const Signature own{number_, static_cast<uint64_t>(kind_), given_};
    if (!gathering_) gathering_.emplace(&own, sizeof own, team_->size);
    if (!gathering_->is_done()) return false;
    if (std::exchange(is_matched_, true)) return deliver();
    for (int rank = 0; rank < team_->size; ++rank) {
      require(std::memcmp(gathering_->part(rank), &own, sizeof own) == 0, cudaErrorLaunchFailure,
              "the ranks' calls to NCCL differ in their order, their counts or their captures");
    }
    gathering_.emplace(own_.data(), own_.size(), team_->size);
    return end();
  }

 private:
  using Signature = std::array<uint64_t, 3>;
  static constexpr char kPoison = -1;

  bool deliver() {
    memory::end_reservation(to_);
    char* const to = static_cast<char*>(to_);
    require(std::all_of(to, to + result_bytes_, [](char x) { return x == kPoison; }) &&
                (from_ == to_ || std::memcmp(from_, own_.data(), given_) == 0),
            cudaErrorLaunchFailure, "a buffer is written before the event of its transfer");
    for (int rank = 0; rank < team_->size; ++rank) {
      const char* part = gathering_->part(rank);
      if (kind_ == Kind::gather) {
        std::memcpy(to + rank * given_, part, given_);
      } else {
        combine(part + (kind_ == Kind::scatter ? team_->rank * result_bytes_ : 0), rank == 0);
      }
    }
    gathering_.reset();
    return true;
  }

  void combine(const char* part, bool is_first) {
    const auto* terms = reinterpret_cast<const float*>(part);
    for (float& y : std::span(static_cast<float*>(to_), result_bytes_ / sizeof(float))) {
      const float x = *terms++;
      y = is_first ? x : (kind_ == Kind::max ? std::max(y, x) : y + x);
    }
  }

  SharedTeam team_;
  Kind kind_;
  const void* from_;
  void* to_;
  uint64_t number_;
  size_t given_, result_bytes_;
  std::vector<char> own_;
  std::optional<Gathering> gathering_;  // First of the signatures, and then of the operands.
  bool is_matched_ = false;
};

Nccl::Status add_call(Call::Kind kind, const void* from, void* to, size_t count, int type,
                      void* communicator, cudaStream_t stream) {
  return answer("ncclCall", kInvalidUsage, [&] {
    require(type == Nccl::kFloat32 || kind == Call::Kind::gather, kInvalidUsage,
            "only float32 is reduced");
    const auto call =
        std::make_shared<Call>(*static_cast<SharedTeam*>(communicator), kind, from, to,
                               count * (type == Nccl::kFloat32 ? sizeof(float) : 1));
    enqueue_transfer(stream, [call] { call->begin(); }, [call] { return call->end(); });
  });
}

Nccl::Status all_reduce(const void* from, void* to, size_t count, int type, int op,
                        void* communicator, cudaStream_t stream) {
  return add_call(op == Nccl::kMax ? Call::Kind::max : Call::Kind::sum, from, to, count, type,
                  communicator, stream);
}

Nccl::Status reduce_scatter(const void* from, void* to, size_t count, int type, int op,
                            void* communicator, cudaStream_t stream) {
  if (op != Nccl::kSum) return kInvalidUsage;
  return add_call(Call::Kind::scatter, from, to, count, type, communicator, stream);
}

Nccl::Status all_gather(const void* from, void* to, size_t count, int type, void* communicator,
                        cudaStream_t stream) {
  return add_call(Call::Kind::gather, from, to, count, type, communicator, stream);
}

Nccl::Status get_unique_id(Nccl::Id* id) {
  id->bytes.fill(kIdByte);
  return 0;
}

Nccl::Status init_rank(void** communicator, int size, Nccl::Id id, int rank) {
  return answer("ncclCommInitRank", kInvalidUsage, [&] {
    require(id.bytes.back() == kIdByte, kInvalidUsage, "that is not the first rank's id");
    *communicator = new SharedTeam(std::make_shared<Team>(rank, size));
  });
}

Nccl::Status abort_team(void* communicator) {
  const std::unique_ptr<SharedTeam> team(static_cast<SharedTeam*>(communicator));
  drop_queued_work();
  memory::end_reservation(nullptr);
  if (team->use_count() == 1) return 0;
  std::fputs("a graph with NCCL's calls outlives their communicator, which would hang\n", stderr);
  std::abort();
}

Nccl::Status async_error(void* communicator, Nccl::Status* status) {
  *status =
      answer("network", kRemoteError, [] {}) * (*static_cast<SharedTeam*>(communicator))->is_stuck;
  return 0;
}

const char* error_string(Nccl::Status /*status*/) { return last_reason(); }
Nccl::Status do_nothing() { return 0; }

}  // namespace
}  // namespace solder::emulator

void* solder::cuda::nccl_function(const char* name) {
  using namespace solder::emulator;
  const auto erased = [](auto* function) { return reinterpret_cast<void*>(function); };
  const std::map<std::string_view, void*> functions = {
      {"ncclGetUniqueId", erased(get_unique_id)},    {"ncclCommInitRank", erased(init_rank)},
      {"ncclCommAbort", erased(abort_team)},         {"ncclCommGetAsyncError", erased(async_error)},
      {"ncclGetErrorString", erased(error_string)},  {"ncclGroupStart", erased(do_nothing)},
      {"ncclGroupEnd", erased(do_nothing)},          {"ncclAllReduce", erased(all_reduce)},
      {"ncclReduceScatter", erased(reduce_scatter)}, {"ncclAllGather", erased(all_gather)}};
  return functions.at(name);
}
