// Ops that pick, join and scatter elements.
#include <algorithm>

#include "common.h"

namespace solder {
namespace {

/// To ONNX Runtime this end is the first element. To the specification, the slice is empty.
bool has_disputed_end(int64_t end, int64_t step) {
  return step < 0 && (end == INT32_MAX || end == INT64_MAX);
}

SliceRange slice_range(int64_t size, int64_t start, int64_t end, int64_t step) {
  if (has_disputed_end(end, step)) end = -size - 1;
  if (step == 0) fail("a step is 0");
  if (size == 0) return {};
  step = std::clamp(step, -size, size);
  const int64_t last = step > 0 ? size : size - 1;
  start = std::clamp<int64_t>(start < 0 ? start + size : start, 0, last);
  end = std::clamp<int64_t>(end < 0 ? end + size : end, step > 0 ? 0 : -1, last);
  const int64_t distance = step > 0 ? end - start : start - end;
  return {start, step, distance > 0 ? (distance - 1) / std::abs(step) + 1 : 0};
}

struct Cut {
  int64_t axis;
  Dim start, end, step;
};

std::optional<std::vector<Cut>> slice_cuts(const Signature& call) {
  const std::optional<Shape> starts = ops::entries(call[1]);
  const std::optional<Shape> ends = ops::entries(call[2]);
  if (!starts || !ends) return std::nullopt;
  const size_t count = starts->size();
  const auto axes = call.value(3) ? call[3].ints() : ops::axis_range(0, std::ssize(*starts));
  const auto steps = call.value(4) ? ops::entries(call[4]) : Shape(count, 1);
  if (!axes || !steps) return std::nullopt;
  if (ends->size() != count || axes->size() != count || steps->size() != count) {
    fail("its starts, ends, axes and steps differ in length");
  }
  std::vector<Cut> cuts;
  for (size_t i = 0; i < count; ++i) {
    const int64_t axis = wrap_axis((*axes)[i], call[0].rank());
    if (std::ranges::count(cuts, axis, &Cut::axis) > 0) fail("axis {} is listed twice", axis);
    cuts.push_back({axis, (*starts)[i], (*ends)[i], (*steps)[i]});
  }
  return cuts;
}

}  // namespace

std::vector<SliceRange> slice_ranges(const Signature& slice) {
  std::vector<SliceRange> ranges;
  for (const int64_t size : slice[0].sizes()) ranges.push_back({.count = size});
  const auto cuts = slice_cuts(slice);
  if (!cuts) fail("the axes of a Slice are not known");
  for (const auto& [axis, start, end, step] : *cuts) {
    ranges[axis] = slice_range(ranges[axis].count, start.value(), end.value(), step.value());
  }
  return ranges;
}

namespace ops {
namespace {

Types infer_slice(const Signature& call) {
  const Type& x = call[0];
  if (!x.shape) return {{x.dtype}};
  const auto cuts = slice_cuts(call);
  if (!cuts) return {{x.dtype, unknown_shape(x.rank())}};
  Shape shape = x.dims();
  std::optional<Shape> contents;
  for (const auto& [axis, start, end, step] : *cuts) {
    Dim& size = shape[axis];
    const auto known = to_ints({size, start, end, step});
    if (known &&
        (call.attributes.has(kSettlesSizes) || !has_disputed_end((*known)[2], (*known)[3]))) {
      const SliceRange range = slice_range((*known)[0], (*known)[1], (*known)[2], (*known)[3]);
      size = range.count;
      if (!x.contents) continue;
      contents.emplace();
      for (int64_t i = 0; i < range.count; ++i) {
        contents->push_back((*x.contents)[range.start + i * range.step]);
      }
    } else if (start != 0 || step != 1 || !end.is_size()) {
      size = Dim::unknown();
    } else if (end != INT64_MAX) {
      size = smaller(size, end);
    }
  }
  return {with_contents({x.dtype, shape}, contents)};
}

Types infer_gather(const Signature& call) {
  const Type& x = call[0];
  const Type& indices = call[1];
  if (!x.shape || !indices.shape) return {{x.dtype}};
  Shape shape = x.dims();
  const auto place =
      shape.erase(shape.begin() + wrap_axis(call.attributes.as<attr::Axis>().axis, x.rank()));
  shape.insert(place, indices.dims().begin(), indices.dims().end());

  const std::optional<Ints> picks = indices.ints();
  if (!x.contents || !picks) return {{x.dtype, shape}};
  Shape contents;
  const int64_t count = std::ssize(*x.contents);
  for (const int64_t pick : *picks) {
    if (pick < -count || pick >= count) return {{x.dtype, shape}};
    contents.push_back((*x.contents)[wrap_axis(pick, count)]);
  }
  return {with_contents({x.dtype, shape}, contents)};
}

Types infer_gather_nd(const Signature& call) {
  const Type& x = call[0];
  const Type& indices = call[1];
  if (!x.shape || !indices.shape || !indices.dim(-1).is_static()) return {{x.dtype}};
  const int64_t batch = call.attributes.as<attr::GatherNd>().batch_dims;
  const int64_t depth = indices.dim(-1).value();
  if (batch < 0 || batch >= indices.rank() || depth > x.rank() - batch) {
    fail("{} cannot index {} with {} batch axes", indices, x, batch);
  }
  for (int64_t axis = 0; axis < batch; ++axis) {
    if (contradict(x.dim(axis), indices.dim(axis))) fail("the batch axes of its inputs differ");
  }
  Shape shape(indices.dims().begin(), indices.dims().end() - 1);
  shape.insert(shape.end(), x.dims().begin() + batch + depth, x.dims().end());
  return {{x.dtype, shape}};
}

/// GatherElements and ScatterElements index one axis, and walk the others in step.
void check_element_indices(const Signature& call) {
  if (!call[0].shape || !call[1].shape) return;
  if (call[0].rank() != call[1].rank()) fail("{} and {} differ in rank", call[0], call[1]);
  const int64_t indexed = wrap_axis(call.attributes.as<attr::Axis>().axis, call[0].rank());
  for (int64_t axis = 0; axis < call[0].rank(); ++axis) {
    const auto sizes = to_ints({call[0].dim(axis), call[1].dim(axis)});
    if (axis != indexed && sizes && (*sizes)[1] > (*sizes)[0]) {
      fail("indices {} reach beyond {}", call[1], call[0]);
    }
  }
}

Types infer_concat(const Signature& call) {
  const DType dtype = common_dtype(call);
  if (!std::ranges::all_of(call.inputs,
                           [](const Value* x) { return x->type().shape.has_value(); })) {
    return {{dtype}};
  }
  Shape shape = call[0].dims();
  const int64_t joined = wrap_axis(call.attributes.as<attr::Axis>().axis, call[0].rank());
  shape[joined] = 0;
  Shape contents;
  for (const Value* input : call.inputs) {
    const Shape& part = input->type().dims();
    if (part.size() != shape.size()) fail("its inputs differ in rank");
    for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
      if (axis == joined) continue;
      if (contradict(shape[axis], part[axis])) fail("its inputs differ along axis {}", axis);
      if (part[axis].is_static()) shape[axis] = part[axis];
    }
    shape[joined] = shape[joined] + part[joined];
    const Shape known = entries(input->type()).value_or(Shape{});
    contents.insert(contents.end(), known.begin(), known.end());
  }
  return {with_contents({dtype, shape}, contents)};
}

Shape split_sizes(const Signature& call, const Dim& whole) {
  const auto count = static_cast<int64_t>(call.output_count);
  Shape sizes = unknown_shape(count);
  if (call.value(1)) {
    sizes = entries(call[1]).value_or(sizes);
    if (const Tensor* given = call.value(1)->constant(); given && !call[1].contents) {
      sizes.clear();
      for (int64_t i = 0; i < given->size(); ++i) sizes.emplace_back(given->int_at(i));
    }
  } else if (count > 0 && whole.is_static()) {
    const int64_t part = (whole.value() + count - 1) / count;
    sizes.assign(count, part);
    sizes.back() = whole.value() - part * (count - 1);
  } else if (count > 0 && whole / count * count == whole) {
    sizes.assign(count, whole / count);
  }
  Dim total = 0;
  for (Dim& size : sizes) total = total + (size = as_size(size));
  if (std::ssize(sizes) != count || contradict(total, whole)) {
    fail("cannot split {} into {} parts of {}", whole, count, sizes);
  }
  return sizes;
}

Types infer_split(const Signature& call) {
  Types parts(call.output_count, call[0].without_contents());
  if (!call[0].shape) return parts;
  const int64_t axis = wrap_axis(call.attributes.as<attr::Axis>().axis, call[0].rank());
  const Shape sizes = split_sizes(call, call[0].dim(axis));
  for (size_t i = 0; i < parts.size(); ++i) {
    Shape shape = call[0].dims();
    shape[axis] = sizes[i];
    parts[i].shape = shape;
  }
  return parts;
}

/// In 16 bits each partial sum would be rounded, and ONNX Runtime has no such kernel.
Expr scatter_add(Expr model, Expr indices, Expr dy, int64_t axis) {
  const Expr terms = widened(dy);
  const Expr zeros = emit("Expand", {terms.scalar(0), shape_of(model)});
  return cast(
      emit("ScatterElements", {zeros, indices, terms}, {{"axis", axis}, {"reduction", "add"}}),
      dy->dtype());
}

/// For an op that picks elements: picking from their positions tells where each came from.
Expr picked_positions(const char* op, Exprs inputs, const Attributes& attributes) {
  inputs[0] = reshape_like(positions(emit("Size", {inputs[0]})), inputs[0]);
  return flat(emit(op, inputs, attributes));
}

auto picking_gradient(const char* op) {
  return [op](const GradCall& c) {
    const Expr picked = picked_positions(op, c.x, c.attributes);
    return Exprs{reshape_like(scatter_add(flat(c.x[0]), picked, flat(c.dy[0]), 0), c.x[0])};
  };
}

/// For the reductions that are not linear. Elements that tie share the gradient equally, and a
/// factor gets the product of the others, even where one is 0.
Exprs reducing_scatter_gradient(const GradCall& c, bool multiplies) {
  const int64_t axis = c.attributes.as<attr::Axis>().axis;
  const auto scatter = [&](const char* reduction, Expr x, Expr updates) {
    return emit("ScatterElements", {x, c.x[1], updates},
                {{"axis", axis}, {"reduction", reduction}});
  };
  const auto at_updates = [&](Expr y) {
    return emit("GatherElements", {y, c.x[1]}, {{"axis", axis}});
  };
  const Expr x = widened(c.x[0]), updates = widened(c.x[2]), dy = widened(c.dy[0]);
  const auto count = [&](Expr test) { return cast(test, x->dtype()); };
  const auto narrowed = [&](Expr dx, Expr dupdates) {
    return Exprs{cast(dx, c.x[0]->dtype()), {}, cast(dupdates, c.x[0]->dtype())};
  };
  if (!multiplies) {
    const Expr y = widened(c.y[0]);
    const Expr own = count(equal(x, y)), theirs = count(equal(updates, at_updates(y)));
    const Expr share = dy / scatter("add", own, theirs);
    return narrowed(own * share, theirs * at_updates(share));
  }
  const Expr own = count(equal(x, x.scalar(0))), theirs = count(equal(updates, x.scalar(0)));
  const Expr zeros = scatter("add", own, theirs);
  const Expr whole = dy * scatter("mul", x + own, updates + theirs);
  return narrowed(
      where(equal(zeros, own), whole / (x + own), x.scalar(0)),
      where(equal(at_updates(zeros), theirs), at_updates(whole) / (updates + theirs), x.scalar(0)));
}

Exprs scatter_gradient(const GradCall& c) {
  const std::string& reduction = c.attributes.as<attr::Scatter>().reduction;
  if (reduction != "none" && reduction != "add")
    return reducing_scatter_gradient(c, reduction == "mul");
  const Expr dy = c.dy[0];
  return {reduction == "add"
              ? dy
              : emit("ScatterElements", {dy, c.x[1], full_like(c.x[2], 0)}, c.attributes),
          {},
          emit("GatherElements", {dy, c.x[1]}, {{"axis", c.attributes.as<attr::Axis>().axis}})};
}

Exprs decompose_scatter_nd(const Call& c) {
  const Expr picked = picked_positions("GatherND", {c.x[0], c.x[1]}, {});
  return {reshape_like(emit("ScatterElements", {flat(c.x[0]), picked, flat(c.x[2])}, c.attributes),
                       c.x[0])};
}

Exprs gather_gradient(const GradCall& c) {
  const Expr x = c.x[0];
  const int64_t axis = wrap_axis(c.attributes.as<attr::Axis>().axis, x.rank());
  const Expr count = emit("Unsqueeze", {emit("Size", {c.x[1]}), x.ints({0})});
  const Expr shape = concat({sizes_of(x, 0, axis), count, sizes_of(x, axis + 1, x.rank())});
  Ints along(x.rank(), 1);
  along[axis] = -1;
  const Expr indices = emit("Expand", {emit("Reshape", {c.x[1], x.ints(along)}), shape});
  return {scatter_add(x, indices, emit("Reshape", {c.dy[0], shape}, {{"allowzero", 1}}), axis)};
}

Exprs concat_gradient(const GradCall& c) {
  const int64_t axis = wrap_axis(c.attributes.as<attr::Axis>().axis, c.x[0].rank());
  Exprs sizes;
  for (const Expr& x : c.x) sizes.push_back(sizes_of(x, axis, axis + 1));
  return emit("Split", {c.dy[0], concat(sizes)}, {{"axis", axis}}, Slots(c.x.size(), true));
}

Exprs split_gradient(const GradCall& c) {
  Exprs parts = c.dy;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (!parts[i]) parts[i] = full_like(c.y[i], 0);
  }
  return {concat(parts, c.attributes.as<attr::Axis>().axis)};
}

}  // namespace

void register_indexing(Registry& registry) {
  const auto mover = [&](OpDef def) {
    def.moves_data = true;
    register_op(registry, std::move(def));
  };
  const Attributes first_axis = {{"axis", 0}};
  mover({.name = "Slice",
         .inputs = {"x", "starts", "ends", "axes?", "steps?"},
         .infer = infer_slice,
         .gradient = picking_gradient("Slice"),
         .static_inputs = {1, 2, 3, 4}});
  mover({.name = "Gather",
         .inputs = {"x", "indices"},
         .defaults = first_axis,
         .infer = infer_gather,
         .gradient = gather_gradient});
  mover({.name = "GatherND",
         .inputs = {"x", "indices"},
         .defaults = Attributes::defaults<attr::GatherNd>(),
         .infer = infer_gather_nd,
         .gradient = picking_gradient("GatherND")});
  mover({.name = "GatherElements",
         .inputs = {"x", "indices"},
         .defaults = first_axis,
         .infer =
             [](const Signature& call) {
               check_element_indices(call);
               return Types{{call[0].dtype, call[1].shape}};
             },
         .gradient =
             [](const GradCall& c) {
               return Exprs{
                   scatter_add(c.x[0], c.x[1], c.dy[0], c.attributes.as<attr::Axis>().axis)};
             }});
  mover({.name = "Concat",
         .inputs = {"x..."},
         .infer = infer_concat,
         .gradient = concat_gradient,
         .precision = kDecomposesNarrow});
  mover({.name = "Split",
         .inputs = {"x", "sizes?"},
         .outputs = {"y..."},
         .defaults = first_axis,
         .infer = infer_split,
         .gradient = split_gradient,
         .static_inputs = {1},
         .precision = kDecomposesNarrow});
  register_op(registry, {.name = "ScatterElements",
                         .inputs = {"x", "indices", "updates"},
                         .defaults = {{"axis", 0}, {"reduction", "none"}},
                         .infer =
                             [](const Signature& call) {
                               check_element_indices(call);
                               require_type(call, 2, {call[0].dtype, call[1].shape});
                               return like_input(call);
                             },
                         .gradient = scatter_gradient});
  register_op(registry, {.name = "ScatterND",
                         .inputs = {"x", "indices", "updates"},
                         .defaults = Attributes::defaults<attr::Scatter>(),
                         .infer = like_input,
                         .decompose = decompose_scatter_nd});
}

}  // namespace ops
}  // namespace solder
