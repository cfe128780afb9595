// libsolder_mpi.so: the one place that knows MPI.
#include <mpi.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <thread>

#include "solder/kernels/device.h"
#include "solder/runtime/collective.h"

namespace solder {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

/// MPI's own errors end the job, as it does by default. No call blocks, so each has a deadline.
class World final : public Collective {
 public:
  World() {
    int is_started = 0;
    MPI_Initialized(&is_started);
    if (int provided = 0; !is_started)
      MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
    MPI_Comm_dup(MPI_COMM_WORLD, &all_);
    MPI_Comm_rank(all_, &rank_);
    MPI_Comm_size(all_, &size_);
    MPI_Comm machine = MPI_COMM_NULL;
    MPI_Comm_split_type(all_, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &machine);
    MPI_Comm_rank(machine, &local_rank_);
    MPI_Comm_free(&machine);
    if (!is_started)
      on_exit([](int status, void* world) { static_cast<World*>(world)->leave(status); }, this);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  int local_rank() const override { return local_rank_; }

  void sum(std::span<float> numbers) override {
    while (!numbers.empty()) {
      const auto count = static_cast<int>(std::min<size_t>(numbers.size(), INT32_MAX));
      call(MPI_Iallreduce, MPI_IN_PLACE, numbers.data(), count, MPI_FLOAT, MPI_SUM);
      numbers = numbers.subspan(count);
    }
  }
  void sum_parts(std::span<const float> all, std::span<float> own) override {
    call(MPI_Ireduce_scatter_block, all.data(), own.data(), count_of(own.size()), MPI_FLOAT,
         MPI_SUM);
  }
  void gather(std::span<std::byte> all) override {
    const size_t each = all.size() / size_;
    const bool is_in_words = each % sizeof(uint32_t) == 0;
    call(MPI_Iallgather, MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, all.data(),
         count_of(is_in_words ? each / sizeof(uint32_t) : each),
         is_in_words ? MPI_UINT32_T : MPI_BYTE);
  }
  void tell(std::span<std::byte> bytes, int from, std::optional<int> to) override {
    const int count = count_of(bytes.size());
    if (!to) return call(MPI_Ibcast, bytes.data(), count, MPI_BYTE, from);
    if (from == *to) return;
    if (rank_ == from) call(MPI_Isend, bytes.data(), count, MPI_BYTE, *to, kData);
    if (rank_ == *to) call(MPI_Irecv, bytes.data(), count, MPI_BYTE, from, kData);
  }
  bool any(bool answer) override {
    std::array<int, 2> roll = {answer, kNobody};
    call(MPI_Iallreduce, MPI_IN_PLACE, roll.data(), 2, MPI_INT, MPI_MAX);
    if (roll[1] != kNobody) give_up(str("rank {} of this job has ended", roll[1]));
    return roll[0] != 0;
  }

  void wait_until(const std::function<bool()>& is_done) override {
    for (const auto start = Clock::now(); !is_done(); std::this_thread::yield()) {
      int is_asked = 0;
      MPI_Iprobe(MPI_ANY_SOURCE, kWaiting, all_, &is_asked, MPI_STATUS_IGNORE);
      if (is_asked || Seconds(Clock::now() - start).count() > timeout_seconds) name_the_absent();
    }
  }

 private:
  static constexpr int kNobody = -1;
  static constexpr int kData = 0, kWaiting = 1;  // Tags.

  static int count_of(size_t count) {
    if (count > INT32_MAX) fail("MPI cannot send {} elements at once", count);
    return static_cast<int>(count);
  }

  /// After a failure MPI is not entered again, since a call that is under way has lost its memory.
  void call(auto start, auto... arguments) {
    if (!failure_.empty()) throw DeviceFailure(failure_);
    MPI_Request request = MPI_REQUEST_NULL;
    start(arguments..., all_, &request);
    wait_until([&] {
      int is_done = 0;
      MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
      return is_done != 0;
    });
  }

  /// Each process that is waiting tells all others so. Those that tell nothing are the cause.
  [[noreturn]] void name_the_absent() {
    constexpr Seconds kTimeToAnswer{3};
    std::vector<MPI_Request> requests(size_);
    for (int other = 0; other < size_; ++other) {
      MPI_Request told = MPI_REQUEST_NULL;
      MPI_Isend(nullptr, 0, MPI_BYTE, other, kWaiting, all_, &told);
      MPI_Request_free(&told);
      MPI_Irecv(nullptr, 0, MPI_BYTE, other, kWaiting, all_, &requests[other]);
    }
    std::vector<std::string> absent;
    for (const auto start = Clock::now(); Clock::now() - start < kTimeToAnswer;) {
      absent.clear();
      for (int other = 0; other < size_; ++other) {
        int has_answered = 0;
        MPI_Test(&requests[other], &has_answered, MPI_STATUS_IGNORE);
        if (!has_answered) absent.push_back(std::to_string(other));
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    const std::string wait = str("{} seconds (--timeout)", timeout_seconds);
    if (absent.empty())
      give_up(str("all ranks have waited for {}, so a GPU or the network is stuck", wait));
    give_up(str("rank{} {} kept the others waiting for {}", absent.size() == 1 ? "" : "s",
                join(absent), wait));
  }

  [[noreturn]] void give_up(std::string why) { throw DeviceFailure(failure_ = std::move(why)); }

  /// Finalizing waits for the others, so it is only for when all are done. Without it, `mpirun`
  /// ends them. There is no deadline, since the first may still be writing its files.
  void leave(int status) {
    if (status != 0 || !failure_.empty()) return;
    std::array<int, 2> roll = {0, rank_};
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Iallreduce(MPI_IN_PLACE, roll.data(), 2, MPI_INT, MPI_MAX, all_, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    // One that was not leaving has failed by now, and its exit ends this wait.
    MPI_Finalize();
  }

  MPI_Comm all_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
  int local_rank_ = 0;
  std::string failure_;
};

}  // namespace
}  // namespace solder

extern "C" solder::Collective* solder_mpi_world(const char* version) {
  if (version != std::string_view(SOLDER_VERSION))
    solder::fail("the MPI back end is for Solder {}, and this is {}", SOLDER_VERSION, version);
  static auto* const kWorld = new solder::World();  // It is used as the process exits.
  return kWorld;
}
