// NonMaxSuppression and Unique. Each is an op with results of a fixed size, padded with -1, and
// then a NonZero, so a plan needs to know of no other size that depends on the data.
#include "common.h"
#include "solder/ir/detection_ops.h"

namespace solder::ops {
namespace {

Expr places_before_padding(Expr padded) {
  return emit("NonZero", {less(padded.scalar(-1), padded)});
}

Types infer_surviving_boxes(const Signature& call) {
  require_rank(call, 1, 3);
  require_type(call, 0,
               {call[1].dtype, Shape{dim_or_unknown(call[1], 0), dim_or_unknown(call[1], 2), 4}});
  return {{DType::int64, call[1].shape}};
}

Exprs decompose_suppression(const Call& c) {
  const Expr boxes = emit("SurvivingBoxes", c.x, c.attributes);
  const Expr places = transposed(places_before_padding(boxes));
  return {concat({slice(places, 1, 0, 2), unsqueeze(emit("GatherND", {boxes, places}), {1})}, 1)};
}

Types infer_distinct_slices(const Signature& call) {
  const Dim count = dim_or_unknown(call[0], call.attributes.as<attr::Axis>().axis);
  return Types(3, {DType::int64, Shape{count}});
}

Types infer_unique(const Signature& call) {
  const Type& x = call[0];
  const Dim distinct = Dim::unknown();
  std::optional<Shape> shape = Shape{distinct};
  Dim count = x.shape ? product(x.dims()) : Dim::unknown();
  if (call.attributes.has("axis")) {
    const int64_t axis = call.attributes.integer("axis");
    count = dim_or_unknown(x, axis);
    shape = x.shape;
    if (shape) (*shape)[wrap_axis(axis, x.rank())] = distinct;
  }
  const Type each{DType::int64, Shape{distinct}};
  return {{x.dtype, shape}, each, {DType::int64, Shape{count}}, each};
}

Exprs decompose_unique(const Call& c) {
  const Expr x = c.attributes.has("axis") ? c.x[0] : flat(c.x[0]);
  const auto axis = c.attributes.get_or<int64_t>("axis", 0);
  const Exprs padded =
      emit("DistinctSlices", {x}, {{"axis", axis}, {"sorted", c.attributes.flag("sorted")}},
           Slots(3, true));
  const Expr found = flat(places_before_padding(padded[0]));
  const Expr firsts = emit("Gather", {padded[0], found});
  return {emit("Gather", {x, firsts}, {{"axis", axis}}), firsts, padded[1],
          emit("Gather", {padded[2], found})};
}

}  // namespace

void register_selections(Registry& registry) {
  const std::vector<std::string> operands = {"boxes", "scores", "most?", "overlap?", "least?"};
  // For each image and class, the indices of the boxes that are kept, the best first.
  register_op(registry, {.name = "SurvivingBoxes",
                         .since = OpDef::kNotStandard,
                         .inputs = operands,
                         .infer = infer_surviving_boxes});
  register_op(
      registry,
      {.name = "NonMaxSuppression",
       .inputs = operands,
       .defaults = Attributes::defaults<attr::Suppression>(),
       .infer = [](const Signature&) { return Types{{DType::int64, Shape{Dim::unknown(), 3}}}; },
       .decompose = decompose_suppression,
       .differentiable = false});
  register_op(registry, {.name = "DistinctSlices",
                         .since = OpDef::kNotStandard,
                         .outputs = {"firsts", "inverse?", "counts?"},
                         .defaults = {{"axis", 0}, {"sorted", 1}},
                         .infer = infer_distinct_slices});
  register_op(registry, {.name = "Unique",
                         .outputs = {"y", "firsts?", "inverse?", "counts?"},
                         .defaults = {{"sorted", 1}},
                         .infer = infer_unique,
                         .decompose = decompose_unique,
                         .differentiable = false});
}

}  // namespace solder::ops
