#pragma once

#include "solder/ir/gradient.h"
#include "solder/ir/op_geometry.h"

namespace solder::ops {

using Types = std::vector<Type>;

void register_elementwise(Registry& registry);
void register_shaping(Registry& registry);
void register_indexing(Registry& registry);
void register_reductions(Registry& registry);
void register_linear(Registry& registry);
void register_neural(Registry& registry);
void register_fused(Registry& registry);
void register_optimizers(Registry& registry);

/// The shape rule of an op that keeps the type of its first input.
Types like_input(const Signature& call);
/// The element type that inputs `first` to `last` share. Throws if they differ.
DType common_dtype(const Signature& call, size_t first = 0, size_t last = SIZE_MAX);
/// Throws if input `i` is present and known to be of another type.
void require_type(const Signature& call, size_t i, const Type& expected);
/// The elements of a short integer tensor, known or not. Empty if even their number is unknown.
std::optional<Shape> entries(const Type& type);
/// `type` with these contents, if it is of a kind that carries contents.
Type with_contents(Type type, std::optional<Shape> contents);
Shape unknown_shape(size_t rank);
/// An entry of a shape tensor as a size. Throws if it is negative.
Dim as_size(const Dim& entry);

/// The type of Linear(x, w, b), where `b` may be null.
Type linear_type(const Type& x, const Type& w, const Type* b, bool transposed);

/// `first`, `first + 1`, ... up to but not including `last`.
Ints axis_range(int64_t first, int64_t last);
/// Sizes `first` up to `last` of `x`, as a tensor.
Expr sizes_of(Expr x, int64_t first, int64_t last);
Expr reduce(const char* op, Expr x, const Ints& axes, bool keep_dims);
/// Sums `dy` over the axes along which `x` was broadcast.
Expr unbroadcast(Expr dy, Expr x);

}  // namespace solder::ops
