// Rotary positions: FusedRotaryEmbedding, and the standard's RotaryEmbedding.
#include "heads.h"
#include "solder/ir/fused_ops.h"

namespace solder::ops {
namespace {

Expr turned_pairs(Expr x, bool is_interleaved) {
  const int64_t size = x.type().dim(-1).value();
  if (size % 2 != 0) fail("its last axis, of {}, has no pairs", size);
  if (!is_interleaved)
    return concat({-slice(x, -1, size / 2, size), slice(x, -1, 0, size / 2)}, -1);
  const auto every_other = [&](int64_t first) {
    return unsqueeze(emit("Slice", {x, x.ints({first}), x.ints({size}), x.ints({-1}), x.ints({2})}),
                     {x.rank()});
  };
  Ints sizes(x.rank());
  sizes.back() = size;
  return reshape(concat({-every_other(1), every_other(0)}, -1), sizes);
}

Exprs decompose_fused_rotary(const Call& c) {
  const auto [is_interleaved, heads] = c.attributes.as<Rotary>();
  const Expr x = heads != 0 ? by_head(c.x[0], heads) : c.x[0];
  return {x * c.x[1] + turned_pairs(x, is_interleaved) * c.x[2]};
}

// Turning a pair back is turning it and changing its sign.
Exprs fused_rotary_gradient(const GradCall& c) {
  const auto [is_interleaved, heads] = c.attributes.as<Rotary>();
  const Expr x = heads != 0 ? by_head(c.x[0], heads) : c.x[0];
  const Expr dy = c.dy[0];
  const Expr dx = unbroadcast(dy * c.x[1] - turned_pairs(dy * c.x[2], is_interleaved), x);
  return {x.rank() == c.x[0].rank() ? dx : merged_heads(dx), unbroadcast(dy * x, c.x[1]),
          unbroadcast(dy * turned_pairs(x, is_interleaved), c.x[2])};
}

Exprs decompose_rotary_embedding(const Call& c) {
  const auto given = c.attributes.as<attr::RotaryEmbedding>();
  const Expr x = by_head(c.x[0], given.num_heads);
  const int64_t size = x.type().dim(3).value();
  const int64_t turned = given.rotary_embedding_dim != 0 ? given.rotary_embedding_dim : size;
  const auto table = [&](size_t i) {
    return unsqueeze(slice(c.x[3] ? emit("Gather", {c.x[i], c.x[3]}) : c.x[i], -1, 0, turned / 2),
                     {1});
  };
  const Expr cos = table(1);
  const Expr sin = table(2);
  // The two numbers of a pair are neighbours, or else half of the turned part apart.
  const bool interleaved = given.interleaved;
  const auto part = [&](int64_t which) {
    return interleaved
               ? emit("Slice", {x, x.ints({which}), x.ints({turned}), x.ints({3}), x.ints({2})})
               : slice(x, 3, which * turned / 2, (which + 1) * turned / 2);
  };
  if (!interleaved && turned == size && c.x[0].rank() == 4)
    return {emit("FusedRotaryEmbedding", {x, concat({cos, cos}, -1), concat({sin, sin}, -1)})};
  const Expr real = part(0);
  const Expr imaginary = part(1);
  Exprs parts = {real * cos - imaginary * sin, real * sin + imaginary * cos};
  if (interleaved)
    parts = {reshape(concat({unsqueeze(parts[0], {4}), unsqueeze(parts[1], {4})}, 4),
                     {0, 0, 0, turned})};
  if (turned < size) parts.push_back(slice(x, 3, turned, size));
  return {c.x[0].rank() == 3 ? merged_heads(concat(parts, 3)) : concat(parts, 3)};
}

}  // namespace

void register_rotary(Registry& registry) {
  register_op(registry, {.name = "FusedRotaryEmbedding",
                         .since = OpDef::kNotStandard,
                         .inputs = {"x", "cos", "sin"},
                         .defaults = Attributes::defaults<Rotary>(),
                         .infer =
                             [](const Signature& call) {
                               if (const DType dtype = common_dtype(call); !is_float(dtype))
                                 fail("it cannot take {}", dtype);
                               return infer_by_decomposing(call, decompose_fused_rotary, 1);
                             },
                         .decompose = decompose_fused_rotary,
                         .gradient = fused_rotary_gradient,
                         .precision = kFollows});
  register_op(registry, {.name = "RotaryEmbedding",
                         .since = 23,
                         .inputs = {"x", "cos", "sin", "positions?"},
                         .defaults = Attributes::defaults<attr::RotaryEmbedding>(),
                         .infer = like_input,
                         .decompose = decompose_rotary_embedding});
}

}  // namespace solder::ops
