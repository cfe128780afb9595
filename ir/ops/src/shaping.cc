// Ops that read, make or change shapes.
#include <algorithm>
#include <cmath>

#include "common.h"
#include "symbol.h"

namespace solder {

Ints permutation(const Attributes& attributes, int64_t rank) {
  Ints order = ops::axis_range(0, rank);
  const Ints given =
      attributes.as<attr::Transpose>().perm.value_or(Ints(order.rbegin(), order.rend()));
  if (!std::ranges::is_permutation(given, order)) {
    fail("{} is not a permutation of {} axes", list_text(given), rank);
  }
  return given;
}

namespace ops {
namespace {

/// The size for an entry of a Reshape's target, where 0 stands for the input's size on that axis.
Dim size_or_copy(const Dim& entry, const Type& x, int64_t axis) {
  Dim size = as_size(entry);
  // Beyond the input's rank, a 0 is an error.
  if (x.shape && axis >= x.rank() && size != 0) return size;
  return Dim::Symbol::unless_zero(size, x.shape ? x.dim(axis) : Dim::unknown());
}

std::optional<Shape> reshaped(const Signature& call) {
  std::optional<Shape> target = entries(call[1]);
  if (!target) return std::nullopt;
  const std::optional<Shape>& source = call[0].shape;
  Dim* free = nullptr;
  for (size_t i = 0; i < target->size(); ++i) {
    Dim& size = (*target)[i];
    if (size == -1 && !free) {
      size = 1;
      free = &size;
    } else if (call.attributes.as<attr::Reshape>().allowzero ||
               !(size.is_static() || size.is_size())) {
      size = as_size(size);
    } else {
      size = size_or_copy(size, call[0], static_cast<int64_t>(i));
    }
  }
  if (free) {
    const Dim rest = product(*target);
    if (rest == 0) fail("beside a size of 0, the -1 in {} could be any size", *entries(call[1]));
    *free = source ? as_size(Dim::Symbol::exact_quotient(product(*source), rest)) : Dim::unknown();
  }
  if (source && contradict(product(*source), product(*target))) {
    fail("cannot reshape {} to {}", *source, *entries(call[1]));
  }
  return target;
}

std::optional<Shape> flattened(const Signature& call) {
  if (!call[0].shape) return unknown_shape(2);
  const int64_t given = call.attributes.as<attr::Axis>().axis;
  const int64_t axis = given == call[0].rank() ? given : wrap_axis(given, call[0].rank());
  const std::span<const Dim> dims = call[0].dims();
  return Shape{product(dims.first(axis)), product(dims.subspan(axis))};
}

std::optional<Shape> squeezed(const Signature& call) {
  if (!call[0].shape) return std::nullopt;
  Shape shape = call[0].dims();
  if (!call.value(1)) {
    if (!to_ints(shape)) return std::nullopt;
    std::erase(shape, Dim(1));
    return shape;
  }
  // Runtimes disagree on what an empty list of axes means.
  const std::optional<Ints> axes = call[1].ints();
  if (!axes || axes->empty()) return std::nullopt;
  for (const int64_t axis : *axes) {
    if (contradict(call[0].dim(axis), 1)) fail("axis {} of {} is not 1", axis, call[0]);
    shape[wrap_axis(axis, call[0].rank())] = -1;
  }
  std::erase(shape, Dim(-1));
  return shape;
}

std::optional<Shape> unsqueezed(const Signature& call) {
  std::optional<Ints> axes = call[1].ints();
  if (!call[0].shape || !axes) return std::nullopt;
  for (int64_t& axis : *axes) axis = wrap_axis(axis, call[0].rank() + std::ssize(*axes));
  std::ranges::sort(*axes);
  if (std::ranges::adjacent_find(*axes) != axes->end()) fail("an axis is listed twice");
  Shape shape = call[0].dims();
  for (const int64_t axis : *axes) shape.insert(shape.begin() + axis, 1);
  return shape;
}

void register_view(Registry& registry, OpDef def, std::optional<Shape> (*shape)(const Signature&)) {
  def.infer = [shape](const Signature& call) {
    return Types{with_contents({call[0].dtype, shape(call)}, call[0].contents)};
  };
  def.gradient = [](const GradCall& c) { return Exprs{reshape_like(c.dy[0], c.x[0])}; };
  def.static_inputs = {1};
  def.moves_data = def.is_view = true;
  def.precision = kDecomposesNarrow;
  register_op(registry, std::move(def));
}

Types infer_shape(const Signature& call) {
  if (!call[0].shape) return {{DType::int64, unknown_shape(1)}};
  const int64_t rank = call[0].rank();
  const auto bound = [&](int64_t at) {
    return std::clamp<int64_t>(at < 0 ? at + rank : at, 0, rank);
  };
  const auto [start, end] = call.attributes.as<attr::ShapeOf>();
  const int64_t first = bound(start);
  const int64_t last = std::max(first, bound(end.value_or(rank)));
  const Shape part(call[0].dims().begin() + first, call[0].dims().begin() + last);
  return {with_contents({DType::int64, Shape{last - first}}, part)};
}

Types infer_size(const Signature& call) {
  const Dim count = call[0].shape ? product(call[0].dims()) : Dim::unknown();
  return {{DType::int64, Shape{}, Shape{count}}};
}

std::optional<Shape> sizes_in(const Type& shape_tensor) {
  std::optional<Shape> shape = entries(shape_tensor);
  if (shape) std::ranges::transform(*shape, shape->begin(), as_size);
  return shape;
}

/// `type`, with every element equal to the only one of `fill`.
Type filled(const Type& type, const Type& fill) {
  std::optional<Shape> contents = entries(type);
  if (!contents || !fill.contents || fill.contents->size() != 1) return type;
  std::ranges::fill(*contents, fill.contents->front());
  return with_contents(type, contents);
}

Types infer_fill(const Signature& call) {
  const auto& fill = call.attributes.as<attr::Fill>().value;
  if (fill.size() != 1) fail("its value must have one element");
  return {filled({fill.dtype(), sizes_in(call[0])}, Type::of(fill))};
}

Types infer_expand(const Signature& call) {
  const std::optional<Shape> target = sizes_in(call[1]);
  if (!target || !call[0].shape) return {{call[0].dtype}};
  return {filled({call[0].dtype, broadcast(call[0].dims(), *target)}, call[0])};
}

Dim range_length(const Signature& call) {
  const auto entry = [&](size_t i) {
    const std::optional<Shape>& contents = call[i].contents;
    return contents && contents->size() == 1 ? contents->front() : Dim::unknown_integer();
  };
  if (entry(2) == 1) {
    const Dim length = entry(1) - entry(0);
    if (length.is_size()) return length;
  }
  const auto number = [&](size_t i) {
    return entry(i).is_static() ? static_cast<double>(entry(i).value()) : call.value(i)->scalar();
  };
  const std::optional<double> start = number(0);
  const std::optional<double> limit = number(1);
  const std::optional<double> delta = number(2);
  if (!start || !limit || !delta) return Dim::unknown();
  const double length = std::ceil((*limit - *start) / *delta);
  if (!(length < 0x1p53)) fail("the range from {} to {} by {} has no end", *start, *limit, *delta);
  return static_cast<int64_t>(std::max(length, 0.0));
}

Types infer_range(const Signature& call) {
  const Dim length = range_length(call);
  const Type type{common_dtype(call), Shape{length}};
  const std::optional<Ints> start = call[0].ints();
  const std::optional<Ints> delta = call[2].ints();
  if (!length.is_static() || length.value() > Type::kMaxContents || !start || !delta ||
      start->size() != 1 || delta->size() != 1)
    return {type};
  Shape contents;
  for (int64_t i = 0; i < length.value(); ++i)
    contents.push_back(Dim(start->front()) + Dim(delta->front()) * i);
  return {with_contents(type, contents)};
}

Types infer_transpose(const Signature& call) {
  if (!call[0].shape) return {{call[0].dtype}};
  Shape shape;
  for (const int64_t axis : permutation(call.attributes, call[0].rank())) {
    shape.push_back(call[0].dim(axis));
  }
  return {{call[0].dtype, shape}};
}

Exprs transpose_gradient(const GradCall& c) {
  const Ints order = permutation(c.attributes, c.x[0].rank());
  if (order.empty()) return {c.dy[0]};
  Ints inverse(order.size());
  for (int64_t i = 0; i < std::ssize(order); ++i) inverse[order[i]] = i;
  return {emit("Transpose", {c.dy[0]}, {{"perm", inverse}})};
}

}  // namespace

void register_shaping(Registry& registry) {
  register_view(registry, {.name = "Identity"},
                [](const Signature& call) { return call[0].shape; });
  register_op(registry, {.name = "Detach",
                         .since = OpDef::kNotStandard,
                         .infer = like_input,
                         .decompose = [](const Call& c) { return Exprs{emit("Identity", c.x)}; },
                         .differentiable = false,
                         .stops_gradient = true});
  register_view(registry,
                {.name = "Reshape",
                 .inputs = {"x", "shape"},
                 .defaults = Attributes::defaults<attr::Reshape>()},
                reshaped);
  register_view(registry, {.name = "Flatten", .defaults = {{"axis", 1}}}, flattened);
  register_view(registry, {.name = "Squeeze", .inputs = {"x", "axes?"}}, squeezed);
  register_view(registry, {.name = "Unsqueeze", .inputs = {"x", "axes"}}, unsqueezed);

  register_op(registry, {.name = "Shape",
                         .defaults = Attributes::defaults<attr::ShapeOf>(),
                         .infer = infer_shape,
                         .type_inputs = {0},
                         .precision = kFollows});
  register_op(registry, {.name = "Size", .infer = infer_size, .type_inputs = {0}});
  register_op(registry, {.name = "ConstantOfShape",
                         .inputs = {"shape"},
                         .defaults = Attributes::defaults<attr::Fill>(),
                         .infer = infer_fill,
                         .static_inputs = {0}});
  register_op(registry, {.name = "Range",
                         .inputs = {"start", "limit", "delta"},
                         .defaults = {{"stash_type", 1}},
                         .infer = infer_range,
                         .static_inputs = {0, 1, 2}});
  register_op(registry,
              {.name = "Expand",
               .inputs = {"x", "shape"},
               .infer = infer_expand,
               .gradient = [](const GradCall& c) { return Exprs{unbroadcast(c.dy[0], c.x[0])}; },
               .static_inputs = {1},
               .moves_data = true});
  register_op(registry, {.name = "Transpose",
                         .infer = infer_transpose,
                         .gradient = transpose_gradient,
                         .moves_data = true,
                         .precision = kDecomposesNarrow});
}

}  // namespace ops
}  // namespace solder
