#pragma once

#include "solder/ir/builder.h"
#include "solder/kernels/block_steps.h"
#include "solder/kernels/tape.h"

// The kernels of a Recurrence's body are made once, and run for each trip with other addresses. So
// planning takes no longer for a longer sequence.

namespace solder {

/// A Recurrence's body with static sizes, and where its values lie in the trip that is running.
class Trips {
 public:
  using Copy = std::function<void(void* to, const void* from, size_t bytes)>;

  /// A slice of a sequence that is not on a boundary of `alignment` bytes is copied. `hook` sees
  /// each node of the body.
  Trips(KernelContext& context, int64_t alignment, Copy copy, const Builder::Hook& hook = {});

  Graph& body() const;
  int64_t count() const { return count_; }
  bool is_state(const Value& value) const;
  /// A value that is neither an input nor an output of the body gets scratch memory.
  template <class T>
  Buffer<T> buffer(const Value& value) {
    return Buffer<T>(place_of(value), value.dtype());
  }
  /// For an input that stays fixed, the node's own operand.
  In operand(const Value& fixed) const { return fixed_.at(&fixed); }
  /// Runs `trip` for each place of the sequences.
  Kernel loop(Kernel trip) const;

 private:
  struct Walk;

  void* const* place_of(const Value& value);

  KernelContext& context_;
  int64_t count_;
  std::shared_ptr<Walk> walk_;
  std::unordered_map<const Value*, In> fixed_;
  std::unordered_map<const Value*, void* const*> places_;
};

/// What a device supplies to run a Recurrence in float32.
struct RecurrenceSteps {
  struct Multiplying {
    Kernel prepare;  ///< Runs before the first trip. May be empty.
    Kernel multiply;
  };

  int64_t alignment = 1;
  Trips::Copy copy;
  /// `b` is the same in each trip.
  std::function<Multiplying(const Product&, In a, In b, Out y)> product;
  /// Empty to decline.
  std::function<Kernel(const std::vector<Tape>&, Trips&)> maps;
};

/// Each trip is the body's products, with one region of maps before, between and after them. Empty
/// if the device cannot run those.
Kernel recurrence_kernel(KernelContext& context, const RecurrenceSteps& steps);

}  // namespace solder
