#pragma once

#include <memory>

#include "solder/ir/exchange.h"
#include "solder/kernels/collective.h"
#include "solder/kernels/kernel.h"

namespace solder {

/// The operands of an `Exchange` node.
struct ExchangeBuffers {
  struct Part {
    Buffer<const std::byte> from;
    Buffer<std::byte> to;  ///< For a sum or a maximum, it may be the same memory.
    size_t bytes = 0;      ///< Of the smaller of the two.
  };

  Exchange::Kind kind;
  std::vector<Part> parts;

  static ExchangeBuffers of(KernelContext& context);
};

/// Joins a device's memory to that of the other processes' devices.
class Link {
 public:
  /// Kernels that come between these two may run while it is under way.
  struct Transfer {
    Kernel start;
    Kernel finish;  ///< Empty if `start` does it all.
  };

  virtual ~Link() = default;

  virtual Transfer transfer(const ExchangeBuffers& exchange) = 0;
  /// Runs a step that has transfers, together with the other processes, and waits for it. `name`
  /// tells it from this process's other steps, and `record` gives it as one callable.
  virtual void run(uint64_t name, const std::function<Kernel()>& record) = 0;
};

/// For a device that computes in the host's memory.
std::unique_ptr<Link> link_on_host(std::shared_ptr<Collective> collective);

}  // namespace solder
