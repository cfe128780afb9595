#pragma once

#include "numpy.h"
#include "solder/passes/training.h"
#include "solder/runtime/collective.h"

namespace solder {

/// Lets the first process read state of which each process has a part, a block at a time.
class Shards {
 public:
  /// `read_own` reads this process's part.
  Shards(Collective& collective, ShardedState sizes, const Graph& graph, ElementReader read_own);

  Rank rank() const { return {collective_.rank(), collective_.size()}; }
  /// Of the whole. Null for a state that is not in parts.
  const Ints* sizes_of(std::string_view name) const;

  /// All processes call this. The first does `work`, and the others serve it until that has ended.
  void on_first(const std::function<void()>& work);
  /// Of the whole, within that work.
  void read(const std::string& name, void* host, size_t offset, size_t count);
  /// The same for all of it. Throws outside that work.
  Tensor whole(const std::string& name, DType dtype);

 private:
  struct Array {
    std::string name;
    Ints sizes;
    size_t part_bytes;
  };
  /// Bytes of one process's part. One for no bytes ends the work.
  struct Request {
    size_t array = 0, offset = 0, count = 0;
  };

  const Array* find(std::string_view name) const;
  /// The first process's request goes to all, and its block comes back.
  void exchange();

  Collective& collective_;
  std::vector<Array> arrays_;  // By name.
  ElementReader read_own_;
  bool is_served_ = false;
  Request request_;
  std::vector<std::byte> block_;
};

}  // namespace solder
