#pragma once

#include <memory>

#include "solder/kernels/collective.h"

namespace solder {

/// The processes that `mpirun` started, or null if it did not start this one with others. Only then
/// is MPI loaded. A process that exits with an error ends them all. Throws if a launcher has
/// started several processes that MPI does not join.
std::shared_ptr<Collective> mpi_world();

}  // namespace solder
