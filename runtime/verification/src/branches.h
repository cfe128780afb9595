#pragma once

#include "solder/runtime/verify.h"

namespace solder {

/// Sets of inputs that take the graph's Ifs to the sides which the usual ones do not. They come
/// from a search over the numbers that each condition compares with, so a side may be left untaken.
/// `room` has the usual choices of sizes.
std::vector<Tensors> inputs_for_branches(const Graph& graph, const Ints& room,
                                         const VerifyOptions& options);

}  // namespace solder
