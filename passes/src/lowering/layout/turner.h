// Turning images between the layout of a file and the one with their channels last.
#pragma once

#include <map>

#include "solder/ir/builder.h"

namespace solder::passes {

/// The permutation that puts the channels last, or else back.
Ints channel_order(int64_t rank, bool to_last);
/// Where an axis goes when the channels go last.
int64_t axis_when_last(int64_t axis, int64_t rank);
/// The axes between the batch and the channels, when those are last.
Ints spatial_axes(int64_t rank);

/// An image with its channels last, as the file has it. That is a view, and is marked as ours.
Expr turned_back(Expr last);
/// What `x` was turned back from, or null.
Value* last_source(const Value* x);
/// The same, but the user's own Transpose counts too, such as a model from TensorFlow has.
Value* transposed_from_last(const Value& x);
/// The value of which `x` is only another shape, or else `x`.
Value* behind_reshapes(Value* x);
/// Whether putting its channels last would copy nothing large.
bool turns_for_free(const Value& x);

/// Each value is turned once, so that the two directions share that.
class Turner {
 public:
  /// `x`, as it broadcasts to that rank, with its channels last.
  Expr last(Expr x, int64_t rank);
  Expr last(Expr x) { return last(x, x.rank()); }
  /// The same for a convolution's weight, or the reverse for its gradient. A region does it.
  Expr weight(Expr w, bool to_last);

 private:
  Expr turn(Expr x, int64_t rank);

  std::map<std::pair<const Value*, int64_t>, Value*> images_;
  std::map<const Value*, Value*> weights_;
};

}  // namespace solder::passes
