#pragma once

#include "borrowed.h"
#include "solder/runtime/executor.h"

namespace solder {

/// A tensor on a device, which may have room for more rows along the axis on which caches grow.
class Held {
 public:
  /// It reads those elements where they are, and never writes to them.
  explicit Held(Tensor borrowed) : store_(std::move(borrowed)), sizes_(store_.sizes()) {}

  const Ints& sizes() const { return sizes_; }
  DType dtype() const { return store_.dtype(); }
  /// With all its room, which is zeros.
  const Tensor& store() const { return store_; }
  /// 0 unless it may grow in place.
  int64_t capacity() const { return capacity_; }

  /// Without the room. That takes a copy if it has any.
  Tensor dense(Executor& pool, Device& device) const;
  Held with_capacity(int64_t rows, Executor& pool, Device& device) const;
  /// A run has written so many rows into its room.
  void grow(int64_t rows);
  /// A run may have written anything into its room.
  void spoil_room() { capacity_ = 0; }

  /// One of its own for a tensor like that, in the memory of `old` if that is fit. It has no
  /// elements until `fill`, so `old` is whole until then.
  static Held like(const Tensor& tensor, const std::optional<Held>& old, Executor& pool);
  void fill(const Tensor& tensor, Device& device);

 private:
  Held(Memory memory, size_t bytes, DType dtype, const Ints& sizes);
  void copy_rows(Tensor& to, Device& device) const;

  Memory memory_;  // Null if it is borrowed.
  size_t bytes_ = 0;
  Tensor store_;
  Ints sizes_;
  int64_t capacity_ = 0;
};

}  // namespace solder
