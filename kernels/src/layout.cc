#include "solder/kernels/layout.h"

#include <algorithm>

#include "solder/ir/op_attributes.h"
#include "solder/ir/op_geometry.h"

namespace solder {
namespace {

Move gathering(const Ints& sizes, Ints strides, int64_t from = 0) {
  return {.from = from, .loops = {sizes, {std::move(strides), dense_strides(sizes)}}};
}

/// The parts of a Concat or a Split.
std::vector<Move> parts_of(const Values& parts, const Ints& whole, int64_t axis, bool joins) {
  const Ints whole_strides = dense_strides(whole);
  std::vector<Move> moves;
  int64_t offset = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (!parts[i]) fail("part {} is missing", i);
    const Ints sizes = parts[i]->type().sizes();
    moves.push_back(joins ? Move{i, 0, 0, offset, {sizes, {dense_strides(sizes), whole_strides}}}
                          : Move{0, i, offset, 0, {sizes, {whole_strides, dense_strides(sizes)}}});
    offset += sizes[axis] * whole_strides[axis];
  }
  return moves;
}

/// How the matrices in the last two axes of an operand are stored.
struct Matrices {
  int64_t rows, columns, pitch;
  bool is_transposed;

  /// Takes those axes from `x`.
  static std::optional<Matrices> take(Loops& x) {
    Ints& strides = x.strides[0];
    const size_t row_axis = x.sizes.size() - 2;
    const auto [rows, columns] = std::pair(x.sizes[row_axis], x.sizes.back());
    const auto [down, across] = std::pair(strides[row_axis], strides.back());
    x.sizes.resize(row_axis);
    strides.resize(row_axis);
    if (rows * columns == 0) return Matrices{rows, columns, 0, false};
    if ((across == 1 || columns == 1) && (down >= columns || rows == 1))
      return Matrices{rows, columns, rows == 1 ? 0 : down, false};
    if ((down == 1 || rows == 1) && across >= rows) return Matrices{rows, columns, across, true};
    return std::nullopt;
  }
};

Ints batch_strides(const Loops& x, const Ints& batch) {
  Ints strides(batch.size() - x.sizes.size());
  for (size_t axis = 0; axis < x.sizes.size(); ++axis)
    strides.push_back(x.sizes[axis] == 1 ? 0 : x.strides[0][axis]);
  return strides;
}

}  // namespace

Ints dense_strides(const Ints& sizes) {
  Ints strides(sizes.size(), 1);
  for (size_t i = sizes.size(); i > 1; --i) strides[i - 2] = strides[i - 1] * sizes[i - 1];
  return strides;
}

Ints broadcast_strides(const Ints& sizes, const Ints& to) {
  Ints strides = dense_strides(sizes);
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] == 1) strides[i] = 0;
  }
  strides.insert(strides.begin(), to.size() - sizes.size(), 0);
  return strides;
}

int64_t offset_of(int64_t index, const Ints& sizes, const Ints& strides) {
  int64_t offset = 0;
  for (size_t i = sizes.size(); i > 0 && index > 0; --i) {
    offset += index % sizes[i - 1] * strides[i - 1];
    index /= sizes[i - 1];
  }
  return offset;
}

bool is_dense(const View& view, const Ints& sizes) {
  const Loops runs = Loops{sizes, {view.strides}}.merged();
  return element_count(sizes) <= 1 || (runs.sizes.size() == 1 && runs.strides[0][0] == 1);
}

int64_t checked_index(int64_t index, int64_t size) {
  if (index < -size || index >= size) fail("index {} is out of range for size {}", index, size);
  return index < 0 ? index + size : index;
}

Loops Loops::merged() const {
  Loops result{{}, std::vector<Ints>(strides.size())};
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] == 1) continue;
    bool continues = !result.sizes.empty();
    for (size_t i = 0; i < strides.size(); ++i) {
      continues = continues && result.strides[i].back() == strides[i][axis] * sizes[axis];
    }
    if (!continues) result.sizes.push_back(1);
    result.sizes.back() *= sizes[axis];
    for (size_t i = 0; i < strides.size(); ++i) {
      result.strides[i].resize(result.sizes.size());
      result.strides[i].back() = strides[i][axis];
    }
  }
  return result.sizes.empty() ? Loops{{1}, std::vector<Ints>(strides.size(), {0})} : result;
}

Loops broadcast_loops(const KernelContext& context) {
  Loops loops{context.output_sizes()};
  for (size_t i = 0; i < context.node().inputs().size(); ++i) {
    loops.strides.push_back(broadcast_strides(context.input_sizes(i), loops.sizes));
  }
  return loops;
}

MapOperand map_operand(KernelContext& context, size_t slot, int64_t alignment, bool narrowest) {
  const Ints sizes = context.input_sizes(slot);
  const Ints all = context.output_sizes();
  const Value& x = narrowest ? context.narrowest(slot) : *context.node().input(slot);
  View view = context.view_of(x);
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] == 1) view.strides[axis] = 0;
  }
  view.strides.insert(view.strides.begin(), all.size() - sizes.size(), 0);
  const int64_t step = Loops{all, {view.strides}}.merged().strides[0].back();
  if ((step == 0 || step == 1) && view.offset * bits(x.dtype()) / 8 % alignment == 0)
    return {context.view_input<float>(x), view.strides};
  return {narrowest ? context.narrowest_input(slot) : context.input<float>(slot),
          broadcast_strides(sizes, all)};
}

AxisSplit AxisSplit::of(const Ints& sizes, int64_t first, int64_t last) {
  const std::span<const int64_t> all = sizes;
  return {element_count(all.first(first)), element_count(all.subspan(first, last - first)),
          element_count(all.subspan(last))};
}

AxisSplit AxisSplit::of(const Ints& sizes, int64_t axis) {
  const int64_t first = wrap_axis(axis, std::ssize(sizes));
  return of(sizes, first, first + 1);
}

std::optional<AxisSplit> reduction_split(const KernelContext& context) {
  const std::optional<Slots> reduced = reduced_axes(signature_of(context.node()));
  if (!reduced) return std::nullopt;
  const Ints sizes = context.input_sizes(0);
  AxisSplit split;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] == 1) continue;
    if ((*reduced)[axis] && split.inner != 1) return std::nullopt;
    int64_t& kept = split.length == 1 ? split.outer : split.inner;
    ((*reduced)[axis] ? split.length : kept) *= sizes[axis];
  }
  return split;
}

AxisSplit running_split(const KernelContext& context) {
  const std::optional<Ints> axis = context.input_type(1).ints();
  if (!axis || axis->size() != 1) fail("its axis is not one integer");
  return AxisSplit::of(context.input_sizes(0), axis->front());
}

std::optional<AxisSplit> norm_split(const KernelContext& context, size_t first) {
  const Ints sizes = context.input_sizes(first);
  const int64_t axis = wrap_axis(context.attributes().as<attr::Axis>().axis, std::ssize(sizes));
  for (const size_t slot : {first + 1, first + 2}) {
    if (context.node().input(slot) &&
        context.input_sizes(slot) != Ints(sizes.begin() + axis, sizes.end())) {
      return std::nullopt;
    }
  }
  return AxisSplit::of(sizes, axis, std::ssize(sizes));
}

std::vector<Move> moves_of(const KernelContext& context) {
  const Node& node = context.node();
  const Ints in = context.input_sizes(0);
  if (node.is("Concat") || node.is("Split")) {
    const int64_t axis = wrap_axis(node.attributes().as<attr::Axis>().axis, std::ssize(in));
    return node.is("Concat") ? parts_of(node.inputs(), context.output_sizes(), axis, true)
                             : parts_of(node.outputs(), in, axis, false);
  }
  const Ints out = context.output_sizes();
  if (node.is("Expand")) return {gathering(out, broadcast_strides(in, out))};
  if (node.is("Slice")) return {slice_move(signature_of(node))};
  const Ints dense = dense_strides(in);
  Ints strides;
  for (const int64_t axis : permutation(node.attributes(), std::ssize(in)))
    strides.push_back(dense[axis]);
  return {gathering(out, strides)};
}

Move slice_move(const Signature& slice) {
  Ints strides = dense_strides(slice[0].sizes());
  Ints counts;
  int64_t from = 0;
  for (const SliceRange& range : slice_ranges(slice)) {
    int64_t& stride = strides[counts.size()];
    from += range.start * stride;
    stride *= range.step;
    counts.push_back(range.count);
  }
  return gathering(counts, strides, from);
}

double Product::flops() const {
  return 2.0 * static_cast<double>(element_count(batch.sizes) * m * n) * static_cast<double>(k);
}

std::optional<Product> Product::of_matmul(Loops a, Loops b) {
  if (a.sizes.size() == 1) a = {{1, a.sizes[0]}, {{0, a.strides[0][0]}}};
  if (b.sizes.size() == 1) b = {{b.sizes[0], 1}, {{b.strides[0][0], 0}}};
  // With one b, the rows of all of a's matrices may make one.
  if (AxisSplit::of(b.sizes, -2).outer == 1) {
    const Loops rows = Loops{{a.sizes.begin(), a.sizes.end() - 1},
                             {{a.strides[0].begin(), a.strides[0].end() - 1}}}
                           .merged();
    if (rows.sizes.size() == 1)
      a = {{rows.sizes[0], a.sizes.back()}, {{rows.strides[0][0], a.strides[0].back()}}};
  }
  const std::optional<Matrices> left = Matrices::take(a);
  const std::optional<Matrices> right = Matrices::take(b);
  if (!left || !right) return std::nullopt;
  const Ints batch =
      Type{DType::undefined, broadcast(to_shape(a.sizes), to_shape(b.sizes))}.sizes();
  return Product{.m = left->rows,
                 .n = right->columns,
                 .k = left->columns,
                 .a_transposed = left->is_transposed,
                 .b_transposed = right->is_transposed,
                 .batch = {batch, {batch_strides(a, batch), batch_strides(b, batch)}},
                 .a_pitch = left->pitch,
                 .b_pitch = right->pitch};
}

Product Product::of_matmul(const Ints& a, const Ints& b) {
  return of_matmul(Loops{a, {dense_strides(a)}}, Loops{b, {dense_strides(b)}}).value_or(Product());
}

}  // namespace solder
