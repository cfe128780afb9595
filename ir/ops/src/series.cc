// Ops that move the steps of each sequence in a batch by that sequence's own number.
#include "common.h"

namespace solder::ops {
namespace {

Types infer_reverse_sequence(const Signature& call) {
  const int64_t batch = call.attributes.integer("batch_axis");
  if ((batch != 0 && batch != 1) || call.attributes.integer("time_axis") != 1 - batch)
    fail("its axes of batch and time must be 0 and 1");
  require_type(call, 1, {DType::int64, Shape{dim_or_unknown(call[0], batch)}});
  return like_input(call);
}

Exprs decompose_reverse_sequence(const Call& c) {
  Ints order = axis_range(0, c.x[0].rank());
  if (order.size() < 2) fail("{} has no axes for batch and time", c.x[0].type());
  if (c.attributes.flag("batch_axis")) std::swap(order[0], order[1]);
  const Expr x = transpose(c.x[0], order);
  const Expr steps = positions(size_of(x, 1)), lengths = unsqueeze(c.x[1], {1});
  const Expr from = index_if(is_within(lengths, size_of(x, 1) + 1),
                             where(less(steps, lengths), lengths - 1 - steps, steps));
  return {transpose(emit("GatherND", {x, unsqueeze(from, {2})}, {{"batch_dims", 1}}), order)};
}

Exprs decompose_tensor_scatter(const Call& c) {
  const Expr cache = c.x[0], update = c.x[1];
  const int64_t rank = cache.rank(), axis = wrap_axis(c.attributes.as<attr::Axis>().axis, rank);
  const std::string& mode = c.attributes.text("mode");
  if (mode != "linear" && mode != "circular") fail("there is no mode '{}'", mode);
  if (axis == 0) fail("it cannot write along the batch axis");
  Expr at = along_axis(positions(size_of(update, axis)), axis, rank);
  if (c.x[2]) at = at + along_axis(c.x[2], 0, rank);
  const Expr size = size_of(cache, axis);
  at = mode == "circular" ? emit("Mod", {at, size}) : index_if(is_within(at, size), at);
  return {emit("ScatterElements", {cache, emit("Expand", {at, shape_of(update)}), update},
               {{"axis", axis}})};
}

}  // namespace

void register_series(Registry& registry) {
  register_op(registry, {.name = "ReverseSequence",
                         .inputs = {"x", "lengths"},
                         .defaults = {{"batch_axis", 1}, {"time_axis", 0}},
                         .infer = infer_reverse_sequence,
                         .decompose = decompose_reverse_sequence});
  register_op(registry, {.name = "TensorScatter",
                         .since = 24,
                         .inputs = {"cache", "update", "starts?"},
                         .defaults = {{"axis", -2}, {"mode", "linear"}},
                         .infer = like_input,
                         .decompose = decompose_tensor_scatter});
}

}  // namespace solder::ops
