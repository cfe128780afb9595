#pragma once

#include <memory>
#include <span>

#include "solder/kernels/device.h"

namespace solder {

/// The processes that train one model together. All must make the same calls, in the same order.
class Collective {
 public:
  virtual ~Collective() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  /// In place, and to the same bits everywhere.
  virtual void sum(std::span<float> numbers) = 0;
  /// Whether any process says true. Each stretch of joint work starts with this, which throws if
  /// one of them has ended.
  virtual bool any(bool answer) = 0;
  /// The kernel of an `AllReduce` node. This one goes through host memory and `sum`; a library that
  /// reaches the device's memory can do better.
  virtual Kernel all_reduce(Device& device, KernelContext& context);
};

/// The processes that `mpirun` started, or null if it did not start this one with others. Only then
/// is MPI loaded. A process that exits with an error ends them all. Throws if a launcher has
/// started several processes that MPI does not join.
std::shared_ptr<Collective> mpi_world();

}  // namespace solder
