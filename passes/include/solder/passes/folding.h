#pragma once

#include <optional>

#include "solder/ir/builder.h"

namespace solder {

/// A builder's hook that turns a node into constants, where its inputs or its types decide them.
/// It does not mind their size. Throws where running the node would.
std::optional<Exprs> fold_node(Builder& builder, const Node& node);

}  // namespace solder
