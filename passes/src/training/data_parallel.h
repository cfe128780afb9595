// What other passes do for a graph that several processes train.
#pragma once

#include "solder/ir/exchange.h"

namespace solder::passes {

/// The AllReduce nodes that gradients come from, so that something can go before those.
class Reductions {
 public:
  /// Makes each gradient this process's own. Empty, changing nothing, unless all were reduced.
  static std::optional<Reductions> undo(Exprs& gradients);
  /// In the buckets that they had.
  void redo(Exprs& gradients, Expr new_weight) const;

  Expr weight;  ///< This process's.
  bool is_mean = false;

 private:
  std::vector<std::vector<size_t>> buckets_;  // Of places among the gradients.
};

/// Gives all processes the FP8 scales that suit the largest values of any.
void share_fp8_scales(Graph& graph);

/// How many elements of a tensor each of so many processes has. The last parts may be padded.
inline int64_t part_length(int64_t count, int64_t processes) {
  return (count + processes - 1) / processes;
}

/// `x`, which is flat and has `count` elements, with zeros up to `length`.
Expr padded_to(Expr x, int64_t count, int64_t length);

/// An AllReduce as one exchange of one flat buffer.
struct FlatReduction {
  Expr weight;    ///< Of all processes. Absent if nothing takes it.
  Exprs results;  ///< Flat. After a scatter, each is only this process's part.

  /// Of the operands in those slots, which have so many elements.
  FlatReduction(Builder& builder, const Node& all_reduce,
                const std::vector<std::pair<size_t, int64_t>>& slots, int64_t processes,
                bool scatters);
};

}  // namespace solder::passes
