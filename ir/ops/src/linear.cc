// Matrix products.
#include "common.h"

namespace solder::ops {
namespace {

void check_inner(const Dim& a, const Dim& b) {
  if (contradict(a, b)) fail("the inner sizes of the product differ: {} and {}", a, b);
}

Types infer_matmul(const Signature& call) {
  const DType dtype = common_dtype(call);
  if (!call[0].shape || !call[1].shape) return {{dtype}};
  const Type& a = call[0];
  const Type& b = call[1];
  check_inner(a.dim(-1), b.dim(b.rank() > 1 ? -2 : -1));
  const auto batch = [](const Type& x) {
    return Shape(x.dims().begin(), x.dims().end() - std::min<int64_t>(x.rank(), 2));
  };
  Shape shape = broadcast(batch(a), batch(b));
  if (a.rank() > 1) shape.push_back(a.dim(-2));
  if (b.rank() > 1) shape.push_back(b.dim(-1));
  return {{dtype, shape}};
}

Types infer_gemm(const Signature& call) {
  const auto side = [&](size_t i, const char* flag) {
    Shape shape = call[i].shape.value_or(unknown_shape(2));
    if (shape.size() != 2) fail("input {} is {}, not a matrix", i, call[i]);
    if (call.attributes.flag(flag)) std::swap(shape[0], shape[1]);
    return shape;
  };
  const Shape a = side(0, "transA");
  const Shape b = side(1, "transB");
  check_inner(a[1], b[0]);
  const Type y{common_dtype(call), Shape{a[0], b[1]}};
  if (call.value(2) && call[2].shape &&
      contradict(y, {y.dtype, broadcast(y.dims(), call[2].dims())})) {
    fail("its addend {} does not broadcast to {}", call[2], y);
  }
  return {y};
}

Exprs matmul_gradient(const GradCall& c) {
  if (c.x[1].rank() == 2) return emit_grad("Linear", {{c.x, {}, c.wanted}, {}, c.dy});
  Expr a = c.x[0];
  Expr b = c.x[1];
  Expr dy = c.dy[0];
  if (b.rank() == 1) b = unsqueeze(b, {-1}), dy = unsqueeze(dy, {-1});
  if (a.rank() == 1) a = unsqueeze(a, {0}), dy = unsqueeze(dy, {-2});
  return {reshape_like(unbroadcast(matmul(dy, transposed(b)), a), c.x[0]),
          reshape_like(unbroadcast(matmul(transposed(a), dy), b), c.x[1])};
}

Exprs decompose_gemm(const Call& c) {
  const auto gemm = c.attributes.as<attr::Gemm>();
  const auto scaled = [&](Expr x, const char* name, float factor) {
    if (factor != 1 && !is_float(x->dtype()))
      fail("an integer Gemm with {} is not supported", name);
    return factor == 1 ? x : x * factor;
  };
  const Expr a = gemm.trans_a ? emit("Transpose", {c.x[0]}) : c.x[0];
  const Expr y =
      scaled(emit("Linear", {a, c.x[1]}, {{"transposed", gemm.trans_b}}), "alpha", gemm.alpha);
  return {c.x[2] && gemm.beta != 0 ? y + scaled(c.x[2], "beta", gemm.beta) : y};
}

Types infer_determinant(const Signature& call) {
  const Type& x = call[0];
  if (!x.shape) return {{x.dtype}};
  if (x.rank() < 2 || contradict(x.dim(-1), x.dim(-2))) fail("{} is not square", x);
  return {{x.dtype, Shape(x.dims().begin(), x.dims().end() - 2)}};
}

Exprs decompose_linear(const Call& c) {
  const Expr y = matmul(
      c.x[0], c.attributes.as<attr::Linear>().transposed ? emit("Transpose", {c.x[1]}) : c.x[1]);
  return {c.x[2] ? y + c.x[2] : y};
}

Exprs linear_gradient(const GradCall& c) {
  const auto rows = [](Expr x) { return emit("Flatten", {x}, {{"axis", x.rank() - 1}}); };
  const auto inner_product = [](Expr a, Expr b) { return matmul(transposed(a), b); };
  const bool flipped = c.attributes.as<attr::Linear>().transposed;
  const Expr x = rows(c.x[0]);
  const Expr dy = rows(c.dy[0]);
  return {emit("Linear", {c.dy[0], c.x[1]}, {{"transposed", !flipped}}),
          flipped ? inner_product(dy, x) : inner_product(x, dy),
          reduce("ReduceSum", dy, {0}, false)};
}

}  // namespace

Type linear_type(const Type& x, const Type& w, const Type* b, bool transposed) {
  if (!x.shape || !w.shape) return {x.dtype};
  if (w.rank() != 2) fail("its weight is {}, not a matrix", w);
  check_inner(x.dim(-1), w.dim(transposed ? 1 : 0));
  Shape shape = x.dims();
  shape.back() = w.dim(transposed ? 0 : 1);
  if (b && contradict(*b, {x.dtype, Shape{shape.back()}})) {
    fail("its bias is {}, for {} columns", *b, shape.back());
  }
  return {x.dtype, shape};
}

void register_linear(Registry& registry) {
  register_op(registry, {.name = "MatMul",
                         .inputs = {"a", "b"},
                         .infer = infer_matmul,
                         .gradient = matmul_gradient,
                         .precision = kProducts});
  register_op(registry, {.name = "Gemm",
                         .inputs = {"a", "b", "c?"},
                         .defaults = Attributes::defaults<attr::Gemm>(),
                         .infer = infer_gemm,
                         .decompose = decompose_gemm,
                         .precision = kProducts});
  register_op(registry, {.name = "Det", .infer = infer_determinant});
  // y = x·w + b over the last axis of x, where w is [in, out], or [out, in] if transposed.
  register_op(registry,
              {.name = "Linear",
               .since = OpDef::kNotStandard,
               .inputs = {"x", "w", "b?"},
               .defaults = Attributes::defaults<attr::Linear>(),
               .infer =
                   [](const Signature& call) {
                     common_dtype(call);
                     return Types{linear_type(call[0], call[1], call.value(2) ? &call[2] : nullptr,
                                              call.attributes.as<attr::Linear>().transposed)};
                   },
               .decompose = decompose_linear,
               .gradient = linear_gradient,
               .precision = {.choice = kProducts.choice}});
}

}  // namespace solder::ops
