// Reductions. Their axes are always an input, whatever the opset of the file.
#include "common.h"

namespace solder {

std::optional<Slots> reduced_axes(const Signature& reduction) {
  const std::optional<Ints> axes = reduction.value(1) ? reduction[1].ints() : Ints{};
  if (!axes || !reduction[0].shape) return std::nullopt;
  const int64_t rank = reduction[0].rank();
  Slots reduced(rank,
                axes->empty() && !reduction.attributes.as<attr::Reduce>().noop_with_empty_axes);
  for (const int64_t axis : *axes) reduced[wrap_axis(axis, rank)] = true;
  return reduced;
}

namespace ops {
namespace {

Types infer_reduction(const Signature& call) {
  const Type& x = call[0];
  const bool keep_dims = call.attributes.as<attr::Reduce>().keepdims;
  const std::optional<Slots> reduced = reduced_axes(call);
  if (!reduced)
    return {keep_dims && x.shape ? Type{x.dtype, unknown_shape(x.rank())} : Type{x.dtype}};
  Shape shape;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (!(*reduced)[axis]) {
      shape.push_back(x.dim(axis));
    } else if (keep_dims) {
      shape.emplace_back(1);
    }
  }
  return {{x.dtype, shape}};
}

/// `y`, a tensor shaped like the result, with the reduced axes put back as ones.
Expr with_kept_axes(const GradCall& c, Expr y) {
  if (c.attributes.as<attr::Reduce>().keepdims || y.rank() == 0 || y.rank() == c.x[0].rank())
    return y;
  return emit("Unsqueeze", {y, c.x[1]});
}

Exprs spread(const GradCall& c, Expr dy) {
  return {emit("Expand", {with_kept_axes(c, dy), shape_of(c.x[0])})};
}

Exprs sum_gradient(const GradCall& c) { return spread(c, c.dy[0]); }

Exprs mean_gradient(const GradCall& c) {
  const Expr results = emit("Size", {c.y[0]});
  const Expr count = emit("Size", {c.x[0]}) / emit("Max", {results, results.scalar(1)});
  const DType dtype = c.dy[0]->dtype();
  const DType wide = is_half(dtype) ? DType::float32 : dtype;  // The count may not fit 16 bits.
  return spread(c, cast(cast(c.dy[0], wide) / cast(count, wide), dtype));
}

// Elements that tie share the gradient equally.
Exprs extremum_gradient(const GradCall& c) {
  const Expr wins = cast(emit("Equal", {c.x[0], with_kept_axes(c, c.y[0])}), c.dy[0]->dtype());
  const Expr winners = emit("ReduceSum", {wins, c.x[1]}, c.attributes);
  return {wins * with_kept_axes(c, c.dy[0] / winners)};
}

// The product of the others, even where one element is 0.
Exprs product_gradient(const GradCall& c) {
  const Expr x = c.x[0];
  const auto over_axes = [&](const char* op, Expr of) {
    return with_kept_axes(c, emit(op, {of, c.x[1]}, c.attributes));
  };
  const Expr is_zero = equal(x, x.scalar(0));
  const Expr zero = cast(is_zero, x->dtype());
  const Expr factors = where(is_zero, x.scalar(1), x);
  const Expr others = where(equal(over_axes("ReduceSum", zero), zero),
                            over_axes("ReduceProd", factors) / factors, x.scalar(0));
  return {with_kept_axes(c, c.dy[0]) * others};
}

// At zero it is 0, as in PyTorch.
Exprs length_gradient(const GradCall& c) {
  const Expr y = with_kept_axes(c, c.y[0]);
  return {c.x[0] / where(equal(y, y.scalar(0)), y.scalar(1), y) * with_kept_axes(c, c.dy[0])};
}

Expr sum_of(const Call& c, Expr x) { return emit("ReduceSum", {x, c.x[1]}, c.attributes); }

Expr log_sum_exp(const Call& c, Expr x) {
  Attributes keeping = c.attributes;
  keeping.set("keepdims", 1);
  Expr top = emit("ReduceMax", {x, c.x[1]}, keeping);
  top = where(emit("IsInf", {top}), x.scalar(0), top);
  const Expr logarithm = emit("Log", {sum_of(c, emit("Exp", {x - top}))});
  return logarithm + reshape_like(top, logarithm);
}

}  // namespace

void register_reductions(Registry& registry) {
  const auto reduction = [&](const char* name, OpDef def) {
    def.name = name;
    def.inputs = {"x", "axes?"};
    def.defaults = Attributes::defaults<attr::Reduce>();
    def.infer = infer_reduction;
    def.static_inputs = {1};
    def.kind = OpKind::reduction;
    register_op(registry, std::move(def));
  };
  reduction("ReduceSum", {.gradient = sum_gradient});
  reduction("ReduceMean", {.gradient = mean_gradient});
  reduction("ReduceMax", {.gradient = extremum_gradient});
  reduction("ReduceMin", {.gradient = extremum_gradient});
  reduction("ReduceProd", {.gradient = product_gradient});

  const auto composite = [&](const char* name, Expr (*formula)(const Call&, Expr),
                             Exprs (*gradient)(const GradCall&) = nullptr) {
    const auto decompose = [formula](const Call& c) {
      return Exprs{cast(formula(c, widened(c.x[0])), c.x[0]->dtype())};
    };
    reduction(name, {.decompose = decompose, .gradient = gradient});
  };
  composite("ReduceL1", [](const Call& c, Expr x) { return sum_of(c, emit("Abs", {x})); });
  composite(
      "ReduceL2", [](const Call& c, Expr x) { return emit("Sqrt", {sum_of(c, x * x)}); },
      length_gradient);
  composite("ReduceSumSquare", [](const Call& c, Expr x) { return sum_of(c, x * x); });
  composite("ReduceLogSum", [](const Call& c, Expr x) { return emit("Log", {sum_of(c, x)}); });
  composite("ReduceLogSumExp", log_sum_exp);
}

}  // namespace ops
}  // namespace solder
