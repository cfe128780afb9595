// Ops that depend on the order of the elements along an axis.
#include "common.h"

namespace solder::ops {
namespace {

Expr arg_extremum(const char* reduction, Expr x, int64_t axis, bool takes_last, bool keep_dims) {
  Expr wins = equal(x, reduce(reduction, x, {axis}, true));
  if (is_float(x->dtype())) wins = emit("Or", {wins, emit("IsNaN", {x})});
  const Expr size = size_of(x, axis);
  const Expr places =
      where(wins, along_axis(positions(size), axis, x.rank()), takes_last ? size.scalar(0) : size);
  return reduce(takes_last ? "ReduceMax" : "ReduceMin", places, {axis}, keep_dims);
}

Exprs decompose_hardmax(const Call& c) {
  const Expr x = c.x[0];
  const int64_t axis = c.attributes.as<attr::Axis>().axis;
  const Expr places = along_axis(positions(size_of(x, axis)), axis, x.rank());
  return {cast(equal(places, arg_extremum("ReduceMax", x, axis, false, true)), x->dtype())};
}

Types infer_top_k(const Signature& call) {
  std::optional<Shape> shape = call[0].shape;
  if (shape) {
    Dim& size = (*shape)[wrap_axis(call.attributes.as<attr::Axis>().axis, call[0].rank())];
    const Shape k = entries(call[1]).value_or(unknown_shape(1));
    if (k.size() != 1) fail("k must have one element");
    if (const auto known = to_ints({k[0], size}); known && (*known)[0] > (*known)[1])
      fail("it cannot take {} of {} elements", k[0], size);
    size = as_size(k[0]);
  }
  return {{call[0].dtype, shape}, {DType::int64, shape}};
}

Exprs top_k_gradient(const GradCall& c) {
  return {emit("ScatterElements", {full_like(c.x[0], 0), c.y[1], c.dy[0]},
               {{"axis", c.attributes.as<attr::Axis>().axis}})};
}

Exprs running_sum_gradient(const GradCall& c) {
  Attributes backwards = c.attributes;
  backwards.set("reverse", !c.attributes.as<attr::Running>().reverse);
  return {emit("CumSum", {c.dy[0], c.x[1]}, backwards)};
}

// A zero gets the products in which it is the only one.
Exprs running_product_gradient(const GradCall& c) {
  const Expr x = widened(c.x[0]), dy = widened(c.dy[0]), axis = c.x[1];
  const auto backwards = [&](Expr terms) {
    return running_sum_gradient({{c.x, c.attributes}, {}, {terms}})[0];
  };
  const Expr is_zero = equal(x, x.scalar(0));
  const Expr factors = where(is_zero, x.scalar(1), x);
  const Expr zeros = emit("CumSum", {cast(is_zero, x->dtype()), axis}, c.attributes);
  const Expr terms = dy * emit("CumProd", {factors, axis}, c.attributes);
  const auto with_zeros = [&](double count) {
    return backwards(where(equal(zeros, x.scalar(count)), terms, x.scalar(0)));
  };
  return {cast(where(is_zero, with_zeros(1), with_zeros(0) / factors), c.x[0]->dtype())};
}

Types infer_nonzero(const Signature& call) {
  Dim count = Dim::unknown();
  if (const Tensor* x = call.value(0)->constant(); x && is_numeric(x->dtype())) {
    int64_t found = 0;
    for (int64_t i = 0, size = x->size(); i < size; ++i) found += x->at(i) != 0;
    count = found;
  }
  // Runtimes disagree on a scalar.
  const bool is_known = call[0].shape && call[0].rank() > 0;
  return {{DType::int64, Shape{is_known ? Dim(call[0].rank()) : Dim::unknown(), count}}};
}

Exprs decompose_compress(const Call& c) {
  const Expr x = c.attributes.has("axis") ? c.x[0] : flat(c.x[0]);
  return {emit("Gather", {x, flat(emit("NonZero", {c.x[1]}))},
               {{"axis", c.attributes.get_or<int64_t>("axis", 0)}})};
}

}  // namespace

void register_ranking(Registry& registry) {
  for (const auto& [name, reduction] :
       {std::pair("ArgMax", "ReduceMax"), {"ArgMin", "ReduceMin"}}) {
    const auto decompose = [reduction](const Call& c) {
      const auto a = c.attributes.as<attr::ArgExtremum>();
      return Exprs{arg_extremum(reduction, c.x[0], a.axis, a.select_last_index, a.keepdims)};
    };
    register_composite(registry, {.name = name,
                                  .defaults = Attributes::defaults<attr::ArgExtremum>(),
                                  .decompose = decompose,
                                  .differentiable = false});
  }
  register_op(registry,
              {.name = "Hardmax",
               .defaults = {{"axis", -1}},
               .infer = like_input,
               .decompose = decompose_hardmax,
               .gradient = [](const GradCall& c) { return Exprs{full_like(c.x[0], 0)}; }});
  register_op(registry, {.name = "TopK",
                         .inputs = {"x", "k"},
                         .outputs = {"y", "indices"},
                         .defaults = Attributes::defaults<attr::TopK>(),
                         .infer = infer_top_k,
                         .gradient = top_k_gradient,
                         .static_inputs = {1}});
  const Attributes forwards = Attributes::defaults<attr::Running>();
  register_op(registry, {.name = "CumSum",
                         .inputs = {"x", "axis"},
                         .defaults = forwards,
                         .infer = like_input,
                         .gradient = running_sum_gradient,
                         .static_inputs = {1},
                         .precision = kArithmetic});
  register_op(registry, {.name = "CumProd",
                         .since = 26,
                         .inputs = {"x", "axis"},
                         .defaults = forwards,
                         .infer = like_input,
                         .gradient = running_product_gradient,
                         .static_inputs = {1}});
  register_op(registry, {.name = "NonZero", .infer = infer_nonzero, .static_inputs = {0}});
  register_composite(
      registry,
      {.name = "Compress", .inputs = {"x", "condition"}, .decompose = decompose_compress});
}

}  // namespace solder::ops
