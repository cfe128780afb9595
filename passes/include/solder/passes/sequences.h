#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "solder/ir/builder.h"

// Solder has no sequences at run time. Where their lengths are known, they are lists of tensors.

namespace solder {

/// A tensor, or a sequence of them. With neither, an absent operand.
struct Item {
  Expr tensor;
  std::shared_ptr<const Exprs> sequence;

  /// These throw if it is the other kind.
  Expr as_tensor() const;
  const Exprs& as_sequence() const;
};
using Items = std::vector<Item>;

/// Thrown where it takes a value that only the graph's inputs can tell.
struct ValueNeeded {
  const Value* value;
};
/// Throws `ValueNeeded` unless `x` is a constant.
const Tensor& known_value(Expr x);

/// Whether `run_sequence_op` takes it.
bool is_sequence_op(const Node& node);
/// The results of a standard op on sequences. Empty if `node` is not one.
std::optional<Items> run_sequence_op(Builder& builder, const Node& node, const Items& x);

}  // namespace solder
