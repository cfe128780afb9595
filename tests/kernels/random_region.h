// Seeded graphs of maps, views and reductions, in all the types that a region holds.
#pragma once

#include <map>

#include "support/support.h"

namespace solder::test {

struct RandomRegion {
  Graph graph;
  Tensors inputs;
  /// How far each output may be from the exact one. Most are 0, since the inputs are small binary
  /// fractions and most ops keep them so.
  std::map<std::string, double> allowed;

  explicit RandomRegion(uint64_t seed);
};

}  // namespace solder::test
