#pragma once

#include <string>
#include <vector>

#include "solder/ir/fused_ops.h"
#include "solder/ir/graph.h"

namespace solder::models {

/// x -> linear -> feed-forward block -> linear -> mean, which is the output "loss".
/// The block is spelled in standard ops, with exact GELU and seeded random weights.
struct FeedForward {
  NormPlace norm = NormPlace::pre;
  bool residual = true;
  bool dropout1 = true;  ///< After the activation.
  bool dropout2 = true;  ///< After the second linear layer.
  double ratio = 0.1;
  Ints input = {2, 768, 768};
  int64_t hidden = 3072;
  uint64_t seed = 0;

  /// Every combination of norm, residual and the two dropouts.
  static std::vector<FeedForward> variants();
  /// For example "feedforward-pre-res1-drop11".
  std::string name() const;
  Graph build() const;
};

}  // namespace solder::models
