#pragma once

#include <memory>

#include "solder/kernels/device.h"

namespace solder {

/// An executor's memory: parts of one block that is taken at the start, and then the device's own.
/// Copies share it.
class Pool {
 public:
  class Exhausted : public Error {
   public:
    using Error::Error;
  };

  /// A `limit` of 0 is none. Throws if the block exceeds it.
  Pool(std::shared_ptr<Device> device, size_t block_bytes, size_t limit);

  /// Throws `Exhausted` if the block and all that is in use beyond it would exceed the limit.
  Memory allocate(size_t bytes);

 private:
  struct Ledger;
  std::shared_ptr<Ledger> ledger_;
};

}  // namespace solder
