#pragma once

#include "solder/ir/graph.h"

namespace solder {

/// For each input of a graph.
using RunSizes = std::vector<Ints>;

/// A series of runs in which some axes grow together with a cache, and no other changes.
class Growth {
 public:
  /// Empty unless the runs are two of such a series, for the cache that is that input.
  static std::optional<Growth> between(const RunSizes& before, const RunSizes& now, size_t cache);

  /// That each run adds.
  int64_t rows() const { return rows_; }
  bool fits(const RunSizes& sizes) const;
  /// The cache's in that run.
  int64_t length_in(const RunSizes& sizes) const;
  /// Of an input, in any run whose cache has that length.
  Shape shape_of(size_t input, const Dim& length) const;

 private:
  struct Axis {
    bool grows;
    int64_t size;  // Less the cache's length, if it grows.
  };

  std::vector<std::vector<Axis>> axes_;
  size_t cache_ = 0;
  int64_t rows_ = 0;
};

}  // namespace solder
