#include "common.h"

#include <algorithm>
#include <numeric>

namespace solder {

void register_builtin_ops(Registry& registry) {
  ops::register_elementwise(registry);
  ops::register_shaping(registry);
  ops::register_indexing(registry);
  ops::register_reductions(registry);
  ops::register_linear(registry);
  ops::register_neural(registry);
  ops::register_fused(registry);
  ops::register_optimizers(registry);
  ops::register_exchanges(registry);
  ops::register_rearranging(registry);
  ops::register_ranking(registry);
  ops::register_einsum(registry);
  ops::register_norms(registry);
  ops::register_windows(registry);
  ops::register_resize(registry);
  ops::register_attention(registry);
  ops::register_rotary(registry);
  ops::register_recurrence(registry);
  ops::register_recurrent(registry);
  ops::register_chain(registry);
  ops::register_quantization(registry);
  ops::register_random(registry);
  ops::register_spectral(registry);
  ops::register_onnxruntime_attention(registry);
  ops::register_packed_blocks(registry);
  ops::register_patches(registry);
  ops::register_sampling(registry);
  ops::register_selections(registry);
  ops::register_series(registry);
  ops::register_integer(registry);
  ops::register_qlinear(registry);
  ops::register_onnxruntime(registry);
  ops::register_scaled(registry);
  ops::register_fusion(registry);
}

Registry& default_registry() {
  static Registry registry = [] {
    Registry builtin;
    register_builtin_ops(builtin);
    return builtin;
  }();
  return registry;
}

namespace ops {

Types like_input(const Signature& call) { return {call[0].without_contents()}; }

Types infer_by_decomposing(const Signature& call, const Decompose& decompose, size_t outputs) {
  constexpr size_t kMostInputs = 16;
  Graph scratch;
  Builder builder(scratch);
  Call typed{Exprs(std::max(call.inputs.size(), kMostInputs)), call.attributes,
             Slots(outputs, true)};
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    if (call.value(i)) typed.x[i] = builder(scratch.add_input("", call[i]));
  }
  Types types;
  for (const Expr& result : decompose(typed)) types.push_back(result ? result.type() : Type{});
  types.resize(outputs);
  return types;
}

void register_composite(Registry& registry, OpDef def) {
  def.infer = [decompose = def.decompose, outputs = def.outputs.size()](const Signature& call) {
    try {
      return infer_by_decomposing(call, decompose, outputs);
    } catch (const Error&) {
      return Types(outputs);  // Too little is known yet. Running it will tell what is wrong.
    }
  };
  register_op(registry, std::move(def));
}

DType common_dtype(const Signature& call, size_t first, size_t last) {
  DType common = DType::undefined;
  for (size_t i = first; i <= last && i < call.inputs.size(); ++i) {
    const DType dtype = call.value(i) ? call[i].dtype : DType::undefined;
    if (dtype == DType::undefined) continue;
    if (common != DType::undefined && common != dtype) fail("it mixes {} and {}", common, dtype);
    common = dtype;
  }
  return common;
}

void require_type(const Signature& call, size_t i, const Type& expected) {
  if (call.value(i) && contradict(call[i], expected)) {
    fail("input {} is {}, where {} is needed", i, call[i], expected);
  }
}

void require_rank(const Signature& call, size_t i, int64_t rank) {
  if (call.value(i) && call[i].shape && call[i].rank() != rank)
    fail("input {} is {}, where {} axes are needed", i, call[i], rank);
}

Dim one_entry(const Signature& call, size_t i) {
  if (call[i].shape && contradict(product(call[i].dims()), 1))
    fail("input {} is {}, where one number is needed", i, call[i]);
  return call[i].contents ? call[i].contents->front() : Dim::unknown_integer();
}

Dim dim_or_unknown(const Type& type, int64_t axis) {
  return type.shape ? type.dim(axis) : Dim::unknown();
}

DType dtype_attribute(const Attributes& attributes, std::string_view name, DType otherwise) {
  const auto number = attributes.get_or<int64_t>(name, 0);
  if (!std::in_range<uint8_t>(number)) fail("{} is not an element type", number);
  return number != 0 ? static_cast<DType>(number) : otherwise;
}

std::optional<Shape> entries(const Type& type) {
  if (type.contents) return type.contents;
  if (!type.shape || type.rank() > 1) return std::nullopt;
  const Dim count = product(*type.shape);
  if (!count.is_static() || count.value() > Type::kMaxContents) return std::nullopt;
  Shape unknown(count.value());
  std::ranges::generate(unknown, Dim::unknown_integer);
  return unknown;
}

Type with_contents(Type type, std::optional<Shape> contents) {
  type.contents.reset();
  const bool wide = type.dtype == DType::int64;
  const bool tracked = wide || type.dtype == DType::int32 || type.dtype == DType::boolean;
  if (!contents || !tracked || !type.shape || type.rank() > 1 ||
      std::ssize(*contents) > Type::kMaxContents || product(*type.shape) != std::ssize(*contents)) {
    return type;
  }
  for (Dim& entry : *contents) {
    if (!wide && entry.is_static() && !std::in_range<int32_t>(entry.value())) {
      entry = Dim::unknown_integer();
    }
  }
  type.contents = std::move(contents);
  return type;
}

Shape unknown_shape(size_t rank) {
  Shape shape(rank);
  std::ranges::generate(shape, Dim::unknown);
  return shape;
}

Dim as_size(const Dim& entry) {
  if (entry.is_static() && entry.value() < 0) fail("size {} is negative", entry);
  return entry.is_size() ? entry : Dim::unknown();
}

Ints axis_range(int64_t first, int64_t last) {
  Ints axes(std::max<int64_t>(last - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

Expr size_of(Expr x, int64_t axis) {
  return emit("Gather",
              {shape_of(x), x.literal(Tensor::scalar(DType::int64, static_cast<double>(axis)))});
}

Expr positions(Expr count) { return emit("Range", {count.scalar(0), count, count.scalar(1)}); }

Expr along_axis(Expr vector, int64_t axis, int64_t rank) {
  return unsqueeze(vector, axis_range(1, rank - wrap_axis(axis, rank)));
}

Expr widened(Expr x) { return x && is_half(x->dtype()) ? cast(x, DType::float32) : x; }

Expr is_within(Expr index, Expr size) {
  return both(less(index.scalar(-1), index), less(index, size));
}

Expr index_if(Expr is_valid, Expr index) { return where(is_valid, index, index.scalar(INT32_MIN)); }

Expr with_shape(Expr x, const Exprs& sizes) {
  return emit("Reshape", {x, concat(sizes)}, {{"allowzero", 1}});
}

Expr reduce(const char* op, Expr x, const Ints& axes, bool keep_dims) {
  return axes.empty() ? x : emit(op, {x, x.ints(axes)}, {{"keepdims", keep_dims}});
}

Expr unbroadcast(Expr dy, Expr x) {
  dy = reduce("ReduceSum", dy, axis_range(0, dy.rank() - x.rank()), false);
  Ints stretched;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const Dim& size = x.type().dim(axis);
    if (size == dy.type().dim(axis)) continue;
    if (size == 1) stretched.push_back(axis);
    if (size.is_static()) continue;
    // Only the run can tell whether this size is 1: the list holds the axis if so, else nothing.
    const Expr is_one = emit("Equal", {sizes_of(x, axis, axis + 1), x.ints({1})});
    const Expr axes = emit("Slice", {x.ints({axis}), x.ints({0}), cast(is_one, DType::int64)});
    dy = emit("ReduceSum", {dy, axes}, {{"noop_with_empty_axes", 1}});
  }
  return reduce("ReduceSum", dy, stretched, true);
}

}  // namespace ops
}  // namespace solder
