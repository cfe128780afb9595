// A random op's `seed` is a float that fixes its numbers in any runtime, so a file has no place for
// the id of its stream. That id follows from the seed or else the node's name, which rewrites keep.
#pragma once

#include <unordered_set>

#include "solder/ir/graph.h"

namespace solder::proto {

/// Whether a standard op of that name draws numbers. A dropout does not count.
bool is_random_op(std::string_view op);

class RandomStreams {
 public:
  /// If the node is of such an op, gives it an id, and a name if it has none.
  void assign(NodeSpec& spec, const std::vector<std::string>& outputs);

 private:
  std::unordered_set<int64_t> taken_;
};

/// Leaves the attributes that the node was loaded with.
void forget_stream(NodeSpec& spec);

}  // namespace solder::proto
