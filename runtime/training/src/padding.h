#pragma once

#include "solder/ir/graph.h"

namespace solder {

/// Whether its name says that it tells real places from padding.
bool is_mask(std::string_view input_name);

/// What examples for `input` are padded with, so that the padding changes no loss. `elements` are
/// all of theirs, and `is_masked` says that a mask is padded with them. `others`, which may be
/// null, are more examples. Throws if nothing tells.
double padding_for(const Value& input, const Tensor& elements, bool is_masked,
                   const Tensor* others);

}  // namespace solder
