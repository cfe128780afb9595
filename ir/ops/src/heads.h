// The two layouts of an attention's operands.
#pragma once

#include "common.h"

namespace solder::ops {

/// [batch, heads, length, size], from that or from [batch, length, heads·size].
inline Expr by_head(Expr x, int64_t heads) {
  if (x.rank() == 4) return x;
  if (x.rank() != 3 || heads < 1) fail("it cannot take {} apart into {} heads", x.type(), heads);
  const Dim size = x.type().dim(2) / heads;
  return transpose(reshape(x, {0, 0, heads, size.is_static() ? size.value() : -1}), {0, 2, 1, 3});
}

inline Expr merged_heads(Expr x) {
  const Dim width = x.type().dim(1) * x.type().dim(3);
  return reshape(transpose(x, {0, 2, 1, 3}), {0, 0, width.is_static() ? width.value() : -1});
}

}  // namespace solder::ops
