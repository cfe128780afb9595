// Ops that pad, repeat or regroup elements, each in terms of simpler moves.
#include "common.h"

namespace solder::ops {
namespace {

/// `x`, with `before` and `after` elements of `fill` along an axis.
Expr pad_with(Expr x, int64_t axis, int64_t before, int64_t after, Expr fill) {
  if (before <= 0 && after <= 0) return x;
  const auto border = [&](int64_t size) {
    return emit(
        "Expand",
        {fill, concat({sizes_of(x, 0, axis), x.ints({size}), sizes_of(x, axis + 1, x.rank())})});
  };
  Exprs parts = {x};
  if (before > 0) parts.insert(parts.begin(), border(before));
  if (after > 0) parts.push_back(border(after));
  return concat(parts, axis);
}

/// `x` without what negative pads take away.
Expr crop(Expr x, int64_t axis, int64_t before, int64_t after) {
  if (before >= 0 && after >= 0) return x;
  return slice(x, axis, std::max<int64_t>(-before, 0), after < 0 ? after : INT64_MAX);
}

Expr pad_from_within(Expr x, int64_t axis, int64_t before, int64_t after, const std::string& mode) {
  before = std::max<int64_t>(before, 0);
  after = std::max<int64_t>(after, 0);
  if (before + after == 0) return x;
  if (x.type().dim(axis) == 0) fail("axis {} has no element to pad with in mode '{}'", axis, mode);
  const Expr size = size_of(x, axis);
  Expr at = positions(size + static_cast<double>(before + after)) - static_cast<double>(before);
  if (mode == "edge") {
    at = emit("Clip", {at, at.scalar(0), size - 1});
  } else if (mode == "wrap") {
    at = emit("Mod", {at, size});
  } else if (mode == "reflect") {
    const Expr period = emit("Max", {2 * size - 2, at.scalar(1)});
    at = emit("Mod", {at, period});
    at = emit("Min", {at, period - at});
  } else {
    fail("there is no mode '{}'", mode);
  }
  return emit("Gather", {x, at}, {{"axis", axis}});
}

Exprs decompose_pad(const Call& c) {
  Expr x = c.x[0];
  const std::optional<Ints> pads = c.x[1].type().ints();
  const std::optional<Ints> axes = c.x[3] ? c.x[3].type().ints() : axis_range(0, x.rank());
  if (!pads || !axes) fail("its pads are not known");
  if (pads->size() != 2 * axes->size())
    fail("it has {} pads for {} axes", pads->size(), axes->size());
  const std::string& mode = c.attributes.as<attr::Pad>().mode;
  for (size_t i = 0; i < axes->size(); ++i) {
    const int64_t axis = wrap_axis((*axes)[i], x.rank());
    const int64_t before = (*pads)[i];
    const int64_t after = (*pads)[axes->size() + i];
    if (std::max(before, after) > INT32_MAX || std::min(before, after) < INT32_MIN)
      fail("a pad is too large");
    if (const Dim size = x.type().dim(axis); size.is_static() && size.value() + before + after < 0)
      fail("pads of {} and {} take more than a size of {}", before, after, size);
    // A crop may reach into the constants at the other end. The other modes repeat what it leaves.
    x = mode == "constant"
            ? crop(pad_with(x, axis, before, after, c.x[2] ? c.x[2] : x.scalar(0)), axis, before,
                   after)
            : pad_from_within(crop(x, axis, before, after), axis, before, after, mode);
  }
  return {x};
}

Exprs decompose_tile(const Call& c) {
  const Expr x = c.x[0];
  Ints new_axes;
  Exprs repeats = {x.ints({})};
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    new_axes.push_back(2 * axis);
    repeats.insert(repeats.end(), {slice(c.x[1], 0, axis, axis + 1), x.ints({1})});
  }
  const Expr repeated = emit("Expand", {unsqueeze(x, new_axes), concat(repeats)});
  return {emit("Reshape", {repeated, shape_of(x) * c.x[1]}, {{"allowzero", 1}})};
}

/// Column less row, for each element of the last two axes.
Expr diagonals(Expr x) {
  return positions(size_of(x, -1)) - unsqueeze(positions(size_of(x, -2)), {1});
}

Exprs decompose_trilu(const Call& c) {
  const Expr offsets = diagonals(c.x[0]);
  const Expr k = c.x[1] ? c.x[1] : offsets.scalar(0);
  const Expr is_cut = c.attributes.as<attr::Trilu>().upper ? less(offsets, k) : less(k, offsets);
  return {where(is_cut, c.x[0].scalar(0), c.x[0])};
}

Exprs decompose_eye(const Call& c) {
  const Expr offsets = diagonals(c.x[0]);
  const auto dtype =
      c.attributes.as<attr::EyeLike>().dtype.value_or(static_cast<int64_t>(c.x[0]->dtype()));
  return {cast(equal(offsets, offsets.ints({c.attributes.as<attr::EyeLike>().k})),
               static_cast<DType>(dtype))};
}

Exprs decompose_one_hot(const Call& c) {
  const int64_t rank = c.x[0].rank() + 1;
  const int64_t axis = wrap_axis(c.attributes.as<attr::Axis>().axis, rank);
  const Expr depth = reshape(cast(c.x[1], DType::int64), {});
  const Expr index = unsqueeze(cast(c.x[0], DType::int64), {axis});
  const Expr wrapped = where(less(index, index.scalar(0)), index + depth, index);
  const Expr is_hot = equal(wrapped, along_axis(positions(depth), axis, rank));
  return {where(is_hot, slice(c.x[2], 0, 1, 2), slice(c.x[2], 0, 0, 1))};
}

struct Blocks {
  Expr size, batch, channels, height, width;

  explicit Blocks(const Call& c)
      : size(c.x[0].ints({c.attributes.as<attr::Blocks>().blocksize})),
        batch(sizes_of(c.x[0], 0, 1)),
        channels(sizes_of(c.x[0], 1, 2)),
        height(sizes_of(c.x[0], 2, 3)),
        width(sizes_of(c.x[0], 3, 4)) {}
};

Exprs regroup(Expr x, const Exprs& split, Ints order, const Exprs& joined) {
  return {emit("Reshape",
               {transpose(emit("Reshape", {x, concat(split)}), std::move(order)), concat(joined)})};
}

Exprs decompose_depth_to_space(const Call& c) {
  const auto [b, n, channels, h, w] = Blocks(c);
  const Expr depth = channels / (b * b);
  const Exprs result = {n, depth, h * b, w * b};
  return c.attributes.as<attr::Blocks>().mode == "CRD"
             ? regroup(c.x[0], {n, depth, b, b, h, w}, {0, 1, 4, 2, 5, 3}, result)
             : regroup(c.x[0], {n, b, b, depth, h, w}, {0, 3, 4, 1, 5, 2}, result);
}

Exprs decompose_space_to_depth(const Call& c) {
  const auto [b, n, channels, h, w] = Blocks(c);
  return regroup(c.x[0], {n, channels, h / b, b, w / b, b}, {0, 3, 5, 1, 2, 4},
                 {n, channels * b * b, h / b, w / b});
}

}  // namespace

void register_rearranging(Registry& registry) {
  register_op(registry, {.name = "Pad",
                         .inputs = {"x", "pads", "value?", "axes?"},
                         .defaults = Attributes::defaults<attr::Pad>(),
                         .infer =
                             [](const Signature& call) {
                               if (!call[0].shape) return Types{{call[0].dtype}};
                               const bool is_known = call[1].ints() &&
                                                     (!call.value(3) || call[3].ints()) &&
                                                     is_numeric(call[0].dtype);
                               return is_known
                                          ? infer_by_decomposing(call, decompose_pad, 1)
                                          : Types{{call[0].dtype, unknown_shape(call[0].rank())}};
                             },
                         .decompose = decompose_pad,
                         .static_inputs = {1, 3}});
  register_composite(registry, {.name = "Tile",
                                .inputs = {"x", "repeats"},
                                .decompose = decompose_tile,
                                .static_inputs = {1}});
  register_op(registry, {.name = "Trilu",
                         .since = 14,
                         .inputs = {"x", "k?"},
                         .defaults = Attributes::defaults<attr::Trilu>(),
                         .infer = like_input,
                         .decompose = decompose_trilu});
  register_composite(registry, {.name = "EyeLike",
                                .defaults = Attributes::defaults<attr::EyeLike>(),
                                .decompose = decompose_eye,
                                .type_inputs = {0},
                                .differentiable = false});
  register_composite(registry, {.name = "OneHot",
                                .inputs = {"indices", "depth", "values"},
                                .defaults = {{"axis", -1}},
                                .decompose = decompose_one_hot,
                                .static_inputs = {1},
                                .differentiable = false});
  register_composite(registry, {.name = "DepthToSpace",
                                .defaults = Attributes::defaults<attr::Blocks>(),
                                .decompose = decompose_depth_to_space});
  register_composite(registry, {.name = "SpaceToDepth", .decompose = decompose_space_to_depth});
}

}  // namespace solder::ops
