// The ops that move nothing, since their results can be read where their input lies.
#pragma once

#include "solder/ir/op.h"
#include "solder/kernels/layout.h"

namespace solder {

/// Whether it is a Transpose, a Slice, a Split or an Expand.
bool is_strided_view(const Node& node);
/// The view of each result of such an op, whose input is `from`.
std::vector<View> views_after(const OpDef& def, const Signature& call, const View& from);
/// `from`, which has the sizes `before`, in row-major order under the sizes `after`. Empty if no
/// strides give that.
std::optional<View> reshaped_view(const View& from, const Ints& before, const Ints& after);

}  // namespace solder
