#include "solder/runtime/collective.h"

#include <cstdlib>

#include "modules.h"
#include "solder/kernels/module.h"

namespace solder {
namespace {

/// What a launcher says of the job's size.
struct Job {
  const char* variable;
  int64_t processes;
};

/// Those of Open MPI, MPICH, MVAPICH, srun and torchrun. Empty for a process that is alone.
std::optional<Job> launch_with_peers() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE",
                           "SLURM_STEP_NUM_TASKS", "WORLD_SIZE"}) {
    if (const char* text = std::getenv(name)) {
      const Job launch{name, std::strtoll(text, nullptr, 10)};
      return launch.processes > 1 ? std::optional(launch) : std::nullopt;
    }
  }
  return std::nullopt;
}

}  // namespace

std::shared_ptr<Collective> mpi_world() {
  static const auto kWorld = []() -> std::shared_ptr<Collective> {
    const std::optional<Job> launch = launch_with_peers();
    if (!launch) return nullptr;
    // MPI's own plugins look for its symbols among the global ones.
    void* entry = load_entry({.library = "libsolder_mpi.so",
                              .variable = "SOLDER_MPI_BACKEND",
                              .symbol = "solder_mpi_world",
                              .title = "MPI",
                              .needs = "an MPI library",
                              .is_global = true});
    Collective* world = reinterpret_cast<Collective* (*)(const char*)>(entry)(build_version());
    if (world->size() != launch->processes) {
      fail(
          "{} says that this job has {} processes, but MPI has joined {}, so each would train "
          "alone and write the same files; start it with Open MPI's mpirun, or unset that for "
          "separate jobs",
          launch->variable, launch->processes, world->size());
    }
    return {std::shared_ptr<void>(), world};
  }();
  return kWorld;
}

}  // namespace solder
