// Batch, instance and group norms of images that have their channels last.
#pragma once

#include <tuple>

#include "lowering/layout/turner.h"

namespace solder::passes {

/// Spells each as sums down the channels' columns, arithmetic on those, and one map.
class NormSpeller {
 public:
  explicit NormSpeller(Turner& turner) : turner_(turner) {}

  /// What replaces a norm or its twin. Empty if the node is none that this can spell.
  std::optional<Exprs> spell(Builder& builder, const Node& node, const Node& sized);

 private:
  struct Site;
  /// For each channel of each image, or of the batch.
  struct Statistics {
    Value *centred, *mean, *variance, *inverse_deviation;
  };

  const Statistics& statistics_at(const Site& site);
  Exprs forward(const Site& site, const Exprs& x);
  Exprs backward(const Site& site, Expr dy, const Exprs& x);

  Turner& turner_;
  /// By image, groups, whether they span the batch, and epsilon. The two directions share them.
  std::map<std::tuple<const Value*, int64_t, bool, float>, Statistics> statistics_;
};

}  // namespace solder::passes
