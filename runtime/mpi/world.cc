// libsolder_mpi.so: the one place that knows MPI.
#include <mpi.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "solder/runtime/collective.h"

namespace solder {
namespace {

/// MPI's own errors end the job, as it does by default.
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
    if (!is_started)
      on_exit([](int status, void* world) { static_cast<World*>(world)->leave(status); }, this);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  void sum(std::span<float> numbers) override {
    while (!numbers.empty()) {
      const auto count = static_cast<int>(std::min<size_t>(numbers.size(), INT32_MAX));
      MPI_Allreduce(MPI_IN_PLACE, numbers.data(), count, MPI_FLOAT, MPI_SUM, all_);
      numbers = numbers.subspan(count);
    }
  }
  bool any(bool answer) override {
    if (const auto [ayes, leaving] = is_broken_ ? std::array{0, 1} : call_roll(answer, false);
        leaving == 0)
      return ayes > 0;
    is_broken_ = true;
    fail("another process of this job has ended");
  }

 private:
  std::array<int, 2> call_roll(bool answer, bool leaves) {
    std::array<int, 2> counts = {answer, leaves};
    MPI_Allreduce(MPI_IN_PLACE, counts.data(), 2, MPI_INT, MPI_SUM, all_);
    return counts;
  }

  /// Finalizing waits for the others, so it is only for when all are done. Without it, `mpirun`
  /// ends them.
  void leave(int status) {
    if (status == 0 && !is_broken_ && call_roll(false, true)[1] == size_) MPI_Finalize();
  }

  MPI_Comm all_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
  bool is_broken_ = false;
};

}  // namespace
}  // namespace solder

extern "C" solder::Collective* solder_mpi_world(const char* version) {
  if (version != std::string_view(SOLDER_VERSION))
    solder::fail("the MPI back end is for Solder {}, and this is {}", SOLDER_VERSION, version);
  static auto* const kWorld = new solder::World();  // It is used as the process exits.
  return kWorld;
}
