#pragma once

#include "solder/ir/gradient.h"
#include "solder/ir/op_attributes.h"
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
void register_exchanges(Registry& registry);
void register_rearranging(Registry& registry);
void register_ranking(Registry& registry);
void register_einsum(Registry& registry);
void register_norms(Registry& registry);
void register_windows(Registry& registry);
void register_resize(Registry& registry);
void register_attention(Registry& registry);
void register_rotary(Registry& registry);
void register_recurrence(Registry& registry);
void register_recurrent(Registry& registry);
void register_chain(Registry& registry);
void register_quantization(Registry& registry);
void register_random(Registry& registry);
void register_spectral(Registry& registry);
void register_onnxruntime_attention(Registry& registry);
void register_packed_blocks(Registry& registry);
void register_patches(Registry& registry);
void register_sampling(Registry& registry);
void register_selections(Registry& registry);
void register_series(Registry& registry);
void register_integer(Registry& registry);
void register_qlinear(Registry& registry);
void register_onnxruntime(Registry& registry);
void register_scaled(Registry& registry);
void register_fusion(Registry& registry);

using Decompose = std::function<Exprs(const Call&)>;
/// The types that a decomposition gives.
Types infer_by_decomposing(const Signature& call, const Decompose& decompose, size_t outputs);
/// For a standard op whose decomposition is its shape rule too.
void register_composite(Registry& registry, OpDef def);
/// For an op that only a device's passes make.
void register_for_plans(Registry& registry, OpDef def);

/// The shape rule of an op that keeps the type of its first input.
Types like_input(const Signature& call);
/// The element type that inputs `first` to `last` share. Throws if they differ.
DType common_dtype(const Signature& call, size_t first = 0, size_t last = SIZE_MAX);
/// Throws if input `i` is present and known to be of another type.
void require_type(const Signature& call, size_t i, const Type& expected);
/// Throws if input `i` is present and known to be of another rank.
void require_rank(const Signature& call, size_t i, int64_t rank);
/// Input `i`, known or not. Throws unless it may be one integer.
Dim one_entry(const Signature& call, size_t i);
Dim dim_or_unknown(const Type& type, int64_t axis);
/// The element type that an attribute gives by its number.
DType dtype_attribute(const Attributes& attributes, std::string_view name, DType otherwise);
/// The elements of a short integer tensor, known or not. Empty if even their number is unknown.
std::optional<Shape> entries(const Type& type);
/// `type` with these contents, if it is of a kind that carries contents.
Type with_contents(Type type, std::optional<Shape> contents);
Shape unknown_shape(size_t rank);
/// An entry of a shape tensor as a size. Throws if it is negative.
Dim as_size(const Dim& entry);

// The usual precision classes.
inline constexpr PrecisionClass kFollows{.choice = PrecisionClass::Choice::follows};
inline constexpr PrecisionClass kFollowsBounded{.choice = kFollows.choice, .is_bounded = true};
inline constexpr PrecisionClass kBounded{.is_bounded = true};
inline constexpr PrecisionClass kArithmetic{.is_arithmetic = true};
inline constexpr PrecisionClass kFollowingArithmetic{.choice = kFollows.choice,
                                                     .is_arithmetic = true};
inline constexpr PrecisionClass kProducts{.choice = PrecisionClass::Choice::narrow,
                                          .decomposes_narrow = true};
inline constexpr PrecisionClass kDecomposesNarrow{.decomposes_narrow = true};

/// The `streams` of a fused op: `seed<n>` for each attribute `ratio<n>` that is not 0.
std::vector<std::string> seeds_of_ratios(const Signature& call);

/// The type of Linear(x, w, b), where `b` may be null.
Type linear_type(const Type& x, const Type& w, const Type* b, bool transposed);

/// Checks the three states of an FP8 layer, from input `first` on. Returns the types of the first
/// two.
Types fp8_state_types(const Signature& call, size_t first);

/// `first`, `first + 1`, ... up to but not including `last`.
Ints axis_range(int64_t first, int64_t last);
/// One size of `x`, as a scalar.
Expr size_of(Expr x, int64_t axis);
/// 0, 1, ... up to but not including a scalar.
Expr positions(Expr count);
/// A vector, shaped to broadcast along that axis of a tensor of that rank.
Expr along_axis(Expr vector, int64_t axis, int64_t rank);
/// 16-bit values are widened for arithmetic that would lose too much.
Expr widened(Expr x);
inline Expr matmul(Expr a, Expr b) { return emit("MatMul", {a, b}); }
inline Expr equal(Expr a, Expr b) { return emit("Equal", {a, b}); }
inline Expr less(Expr a, Expr b) { return emit("Less", {a, b}); }
inline Expr both(Expr a, Expr b) { return emit("And", {a, b}); }
/// Whether it is from 0 up to but not including `size`.
Expr is_within(Expr index, Expr size);
/// Where it is not valid, an index that the op which reads it refuses.
Expr index_if(Expr is_valid, Expr index);
/// With the sizes that these tensors list, in which 0 is a size.
Expr with_shape(Expr x, const Exprs& sizes);
inline Expr flat(Expr x) { return reshape(x, {-1}); }
Expr reduce(const char* op, Expr x, const Ints& axes, bool keep_dims);
/// Sums `dy` over the axes along which `x` was broadcast.
Expr unbroadcast(Expr dy, Expr x);

}  // namespace solder::ops
