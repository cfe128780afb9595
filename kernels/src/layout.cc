#include "solder/kernels/layout.h"

#include <algorithm>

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
  const int64_t axis = wrap_axis(context.attributes().integer("axis"), std::ssize(sizes));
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
    const int64_t axis = wrap_axis(node.attributes().integer("axis"), std::ssize(in));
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

Product Product::of_matmul(Ints a, Ints b) {
  if (a.size() == 1) a.insert(a.begin(), 1);
  if (b.size() == 1) b.push_back(1);
  Product layout{a[a.size() - 2], b.back(), a.back()};
  a.resize(a.size() - 2);
  b.resize(b.size() - 2);
  if (element_count(b) == 1) {
    layout.m *= element_count(a);
    a.clear();
  }
  const Ints batch = Type{DType::undefined, broadcast(to_shape(a), to_shape(b))}.sizes();
  layout.batch = {batch, {broadcast_strides(a, batch), broadcast_strides(b, batch)}};
  for (int64_t& stride : layout.batch.strides[0]) stride *= layout.m * layout.k;
  for (int64_t& stride : layout.batch.strides[1]) stride *= layout.k * layout.n;
  return layout;
}

}  // namespace solder
