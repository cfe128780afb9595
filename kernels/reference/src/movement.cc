// Kernels that move or make elements.
#include <cstring>

#include "elements.h"
#include "solder/ir/op_attributes.h"

namespace solder::reference {
namespace {

/// Copies runs of elements from an input to an output, whatever their type.
class Copier {
 public:
  explicit Copier(KernelContext& context, size_t input = 0, size_t output = 0)
      : from_(context.input<char>(input)),
        to_(context.output<char>(output)),
        width_(bits(context.input_type(input).dtype) / 8) {}
  void operator()(int64_t to, int64_t from, int64_t count = 1) const {
    std::memcpy(to_.get() + to * width_, from_.get() + from * width_, count * width_);
  }

 private:
  Buffer<const char> from_;
  Buffer<char> to_;
  int64_t width_;
};

Kernel view(KernelContext& context) {
  return [copy = Copier(context), count = element_count(context.input_sizes(0))] {
    copy(0, 0, count);
  };
}

Kernel move_elements(KernelContext& context) {
  std::vector<std::pair<Copier, Move>> moves;
  for (Move move : moves_of(context)) {
    move.loops = move.loops.merged();
    moves.emplace_back(Copier(context, move.input, move.output), move);
  }
  return [moves] {
    for (const auto& [copy, move] : moves) {
      const auto& [sizes, strides] = move.loops;
      for_rows(move.loops, [&](int64_t first, int64_t length) {
        const int64_t from = move.from + offset_of(first, sizes, strides[0]);
        const int64_t to = move.to + offset_of(first, sizes, strides[1]);
        if (strides[0].back() == 1 && strides[1].back() == 1) return copy(to, from, length);
        for (int64_t i = 0; i < length; ++i)
          copy(to + i * strides[1].back(), from + i * strides[0].back());
      });
    }
  };
}

Kernel where(KernelContext& context) {
  return [condition = Reader<int64_t>(context, 0), a = Copier(context, 1), b = Copier(context, 2),
          loops = broadcast_loops(context)] {
    for (int64_t i = 0, count = element_count(loops.sizes); i < count; ++i) {
      const auto at = [&](size_t k) { return offset_of(i, loops.sizes, loops.strides[k]); };
      condition[at(0)] != 0 ? a(i, at(1)) : b(i, at(2));
    }
  };
}

Kernel gather(KernelContext& context) {
  return [copy = Copier(context), indices = Reader<int64_t>(context, 1),
          count = element_count(context.input_sizes(1)),
          x = AxisSplit::of(context.input_sizes(0), context.attributes().as<attr::Axis>().axis)] {
    for (int64_t outer = 0; outer < x.outer; ++outer) {
      for (int64_t i = 0; i < count; ++i) {
        const int64_t row = outer * x.length + checked_index(indices[i], x.length);
        copy((outer * count + i) * x.inner, row * x.inner, x.inner);
      }
    }
  };
}

Kernel gather_nd(KernelContext& context) {
  const Ints sizes = context.input_sizes(0);
  const Ints index_sizes = context.input_sizes(1);
  const int64_t batch = context.attributes().as<attr::GatherNd>().batch_dims;
  const int64_t depth = index_sizes.back();
  const AxisSplit x = AxisSplit::of(sizes, batch, batch + depth);
  const int64_t picks = AxisSplit::of(index_sizes, batch, std::ssize(index_sizes) - 1).length;
  return [=, copy = Copier(context), indices = Reader<int64_t>(context, 1)] {
    for (int64_t i = 0; i < x.outer * picks; ++i) {
      int64_t row = i / picks;
      for (int64_t d = 0; d < depth; ++d) {
        row = row * sizes[batch + d] + checked_index(indices[i * depth + d], sizes[batch + d]);
      }
      copy(i * x.inner, row * x.inner, x.inner);
    }
  };
}

/// For GatherElements and ScatterElements: from the place of an index to the element it means.
auto element_finder(KernelContext& context) {
  const Ints sizes = context.input_sizes(0);
  const int64_t axis = wrap_axis(context.attributes().as<attr::Axis>().axis, std::ssize(sizes));
  Ints strides = dense_strides(sizes);
  const int64_t stride = std::exchange(strides[axis], 0);
  return [=, indices = Reader<int64_t>(context, 1), walked = context.input_sizes(1)](int64_t i) {
    return offset_of(i, walked, strides) + checked_index(indices[i], sizes[axis]) * stride;
  };
}

Kernel gather_elements(KernelContext& context) {
  return [copy = Copier(context), find = element_finder(context),
          count = element_count(context.input_sizes(1))] {
    for (int64_t i = 0; i < count; ++i) copy(i, find(i));
  };
}

template <class T>
Kernel scatter_elements(KernelContext& context) {
  const std::map<std::string, T (*)(T, T)> reductions = {
      {"none", [](T, T update) { return update; }},
      {"add", plus},
      {"mul", times},
      {"min", least<T>},
      {"max", greatest<T>}};
  const auto reduction = reductions.find(context.attributes().as<attr::Scatter>().reduction);
  if (reduction == reductions.end()) return {};
  const int64_t size = element_count(context.input_sizes(0));
  return [x = Reader<T>(context, 0), updates = Reader<T>(context, 2), y = Writer(context),
          totals = context.scratch<T>(size), find = element_finder(context),
          combine = reduction->second, size, count = element_count(context.input_sizes(1))] {
    T* total = totals.get();
    for (int64_t i = 0; i < size; ++i) total[i] = x[i];
    for (int64_t i = 0; i < count; ++i) total[find(i)] = combine(total[find(i)], updates[i]);
    for (int64_t i = 0; i < size; ++i) y.set(i, total[i]);
  };
}

Kernel constant_of_shape(KernelContext& context) {
  const auto& fill = context.attributes().as<attr::Fill>().value;
  if (bits(fill.dtype()) < 8) return {};
  return [fill, y = context.output<char>(), count = element_count(context.output_sizes())] {
    for (int64_t i = 0; i < count; ++i)
      std::memcpy(y.get() + i * fill.byte_size(), fill.data(), fill.byte_size());
  };
}

template <class T>
Kernel range(KernelContext& context) {
  return [start = Reader<T>(context, 0), delta = Reader<T>(context, 2), y = Writer(context),
          count = element_count(context.output_sizes())] {
    for (int64_t i = 0; i < count; ++i)
      y.set(i, plus(start[0], times(static_cast<T>(i), delta[0])));
  };
}

}  // namespace

void add_movement_kernels(KernelTable& table) {
  const auto mover = [&](const char* op, Kernel (*make)(KernelContext&)) {
    table.add(op, [make](KernelContext& context) {
      const size_t data = context.node().is("Where") ? 1 : 0;
      return bits(context.input_type(data).dtype) >= 8 ? make(context) : Kernel();
    });
  };
  for (const char* op : {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}) mover(op, view);
  for (const char* op : kMoveOps) mover(op, move_elements);
  mover("Where", where);
  mover("Gather", gather);
  mover("GatherND", gather_nd);
  mover("GatherElements", gather_elements);
  table.add("ConstantOfShape", constant_of_shape);
  table.add("ScatterElements", by_number_kind([]<class T>(KernelContext& context, T) {
              return scatter_elements<T>(context);
            }));
  table.add("Range",
            by_number_kind([]<class T>(KernelContext& context, T) { return range<T>(context); }));
}

}  // namespace solder::reference
