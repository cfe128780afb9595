#pragma once

#include <memory>

#include "lowering.h"

namespace solder {

/// Where a value's first element is: in the memory of `storage`, which is no view.
struct Location {
  const Value* storage = nullptr;
  int64_t offset = 0;  ///< In bytes.
};

struct Task {
  struct Access {
    Location location;
    KernelContext::Binding* binding;
  };

  std::string op;
  NodeOrigin origin;
  std::shared_ptr<KernelContext> context;  ///< A task shares it with the one that repeats it.
  Kernel kernel;
  /// The tasks of one stream run in order. A GPU's exchanges are on the second, and the first waits
  /// for each by `finish`.
  int stream = 0;
  Kernel finish;
  std::vector<Access> reads, writes;
  bool is_fallback = false;
  bool is_only_for_cold_starts = false;  ///< All that it does is for `TaskSchedule::ahead`.

  bool is_exchange() const { return context->node().is("Exchange"); }
  /// All of it as one launch, going by its operands.
  Launch launch() const;
};

size_t bytes_of(const Value* value);

}  // namespace solder
