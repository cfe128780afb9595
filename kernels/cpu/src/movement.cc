// Kernels that move, pick and choose floating-point elements.
#include "solder/ir/gradient.h"
#include "solder/ir/op_attributes.h"
#include "walks.h"

namespace solder::cpu {
namespace {

Kernel where(const Machine& machine, KernelContext& context) {
  const auto operand = [&](size_t slot) { return map_operand(context, slot, 1, false); };
  const MapOperand x[] = {operand(0), operand(1), operand(2)};
  return strided(machine, {context.output_sizes(), {x[0].strides, x[1].strides, x[2].strides}},
                 [condition = x[0].buffer, a = x[1].buffer, b = x[2].buffer,
                  y = context.output<float>()](const Run& run) {
                   const uint8_t* test =
                       reinterpret_cast<const uint8_t*>(condition.get()) + run.offsets[0];
                   const float* yes = a.get() + run.offsets[1];
                   const float* no = b.get() + run.offsets[2];
                   float* out = y.get() + run.first;
                   for (int64_t i = 0; i < run.count; ++i)
                     out[i] = test[i * run.steps[0]] ? yes[i * run.steps[1]] : no[i * run.steps[2]];
                 });
}

/// Empty unless the move swaps the axis that is dense in `x` with the one that is dense in `y`.
Kernel transpose_tiles(const Machine& machine, const Move& move, Buffer<const char> x,
                       Buffer<char> y) {
  constexpr int64_t kTile = 64;
  Loops loops = move.loops.merged();
  const size_t dense = std::ranges::find(loops.strides[0], 1) - loops.strides[0].begin();
  if (dense + 1 >= loops.sizes.size() || loops.strides[1].back() != 1) return {};
  const int64_t rows = loops.sizes.back();
  const int64_t columns = loops.sizes[dense];
  const int64_t x_stride = loops.strides[0].back();
  const int64_t y_stride = loops.strides[1][dense];
  // The loops come to walk the tiles. Two more operands find each tile's first row and column.
  loops.strides.resize(4, Ints(loops.sizes.size()));
  loops.strides[2].back() = loops.strides[3][dense] = 1;
  for (const size_t axis : {dense, loops.sizes.size() - 1}) {
    loops.sizes[axis] = (loops.sizes[axis] + kTile - 1) / kTile;
    for (Ints& strides : loops.strides) strides[axis] *= kTile;
  }
  return [=] {
    machine.for_ranges(element_count(loops.sizes), std::min(kTile, rows) * std::min(kTile, columns),
                       [&](int64_t begin, int64_t end, int64_t) {
                         for (int64_t tile = begin; tile < end; ++tile) {
                           const auto at = [&](size_t k) {
                             return offset_of(tile, loops.sizes, loops.strides[k]);
                           };
                           machine.vector->transpose(
                               reinterpret_cast<const float*>(x.get()) + move.from + at(0),
                               x_stride, std::min(kTile, rows - at(2)),
                               std::min(kTile, columns - at(3)),
                               reinterpret_cast<float*>(y.get()) + move.to + at(1), y_stride);
                         }
                       });
  };
}

template <class T>
Kernel copy_runs(const Machine& machine, const Move& move, Buffer<const char> x, Buffer<char> y) {
  return strided(machine, move.loops, [=, first = move.from, place = move.to](const Run& run) {
    const T* from = reinterpret_cast<const T*>(x.get()) + first + run.offsets[0];
    T* to = reinterpret_cast<T*>(y.get()) + place + run.offsets[1];
    if (run.steps[0] == 1 && run.steps[1] == 1) {
      std::copy_n(from, run.count, to);
    } else if (run.steps[0] == 0 && run.steps[1] == 1) {
      std::fill_n(to, run.count, *from);
    } else {
      for (int64_t i = 0; i < run.count; ++i) to[i * run.steps[1]] = from[i * run.steps[0]];
    }
  });
}

Kernel gather_grad(const Machine& machine, KernelContext& context) {
  const size_t slot = GradLayout::of(context.node()).x(1);
  const AxisSplit x =
      AxisSplit::of(context.output_sizes(), context.attributes().as<attr::Axis>().axis);
  const Out dx = context.output<float>();
  const Kernel sums = [=, dy = context.input<float>(0), indices = context.input(slot),
                       dtype = context.input_type(slot).dtype,
                       picks = element_count(context.input_sizes(slot))] {
    for (int64_t i = 0; i < x.outer * picks; ++i) {
      const int64_t row =
          checked_index(read_element<int64_t>(indices.get(), dtype, i % picks), x.length);
      machine.vector->accumulate(dy.get() + i * x.inner, x.inner,
                                 dx.get() + (i / picks * x.length + row) * x.inner);
    }
  };
  return in_sequence(
      {flat(machine, context.output_sizes(),
            [dx](int64_t first, int64_t count) { std::fill_n(dx.get() + first, count, 0.0F); }),
       sums});
}

/// For an index that repeats along each row, as a cache's does.
Kernel scatter_rows(const Machine& /*machine*/, KernelContext& context) {
  const int64_t axis = context.attributes().as<attr::Axis>().axis;
  const std::string reduction = context.attributes().as<attr::Scatter>().reduction;
  const Value& indices = *context.node().input(1);
  const Ints sizes = context.input_sizes(0);
  Ints rows = context.input_sizes(2), index_strides = context.view_of(indices).strides;
  const int64_t along = wrap_axis(axis, std::ssize(sizes));
  const DType dtype = context.input_type(0).dtype;
  if (reduction != "none" || along + 1 == std::ssize(sizes) || bits(dtype) < 8 ||
      rows != indices.type().sizes() || rows.size() != sizes.size() || index_strides.back() != 0 ||
      !std::ranges::equal(rows, sizes, std::less_equal()))
    return {};
  Ints strides = dense_strides(sizes);
  const int64_t step = std::exchange(strides[along], 0), width = bits(dtype) / 8;
  const int64_t row_bytes = std::exchange(rows.back(), 1) * width;
  context.allow_in_place(0, 0);
  return [=, x = context.input<char>(0), at = context.view_input(indices), type = indices.dtype(),
          updates = context.input<char>(2), y = context.output<char>()] {
    if (x.get() != y.get()) std::copy_n(x.get(), byte_size(dtype, sizes), y.get());
    for (int64_t row = 0; row_bytes > 0 && row < element_count(rows); ++row) {
      const int64_t index = checked_index(
          read_element<int64_t>(at.get(), type, offset_of(row, rows, index_strides)), sizes[along]);
      std::copy_n(updates.get() + row * row_bytes, row_bytes,
                  y.get() + (offset_of(row, rows, strides) + index * step) * width);
    }
  };
}

}  // namespace

Kernel move_elements(const Machine& machine, const Move& move, int64_t width, Buffer<const char> x,
                     Buffer<char> y) {
  switch (width) {
    case 1: return copy_runs<uint8_t>(machine, move, x, y);
    case 2: return copy_runs<uint16_t>(machine, move, x, y);
    case 4: {
      const Kernel tiles = transpose_tiles(machine, move, x, y);
      return tiles ? tiles : copy_runs<uint32_t>(machine, move, x, y);
    }
    case 8: return copy_runs<uint64_t>(machine, move, x, y);
    default: fail("elements of {} bytes are not supported", width);
  }
}

void add_movement_kernels(const Kernels& kernels) {
  kernels.add("Where", where);
  kernels.add("GatherGrad", gather_grad);
  kernels.add_for_any_type("ScatterElements", scatter_rows);
}

}  // namespace solder::cpu
