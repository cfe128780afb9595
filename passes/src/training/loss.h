#pragma once

#include "solder/ir/builder.h"

namespace solder::passes {

/// The sum of all its elements, in float32.
Expr float_total(Expr x);
/// For each label of a cross-entropy, whether it counts.
Expr counted_labels(Builder& builder, const Node& cross_entropy);
/// What a cross-entropy's mean is over: the labels that count, each by its class's weight.
Expr weight_of_labels(Builder& builder, const Node& cross_entropy);

}  // namespace solder::passes
