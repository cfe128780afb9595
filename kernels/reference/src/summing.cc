// Kernels that combine many elements into each result.
#include <cmath>
#include <limits>

#include "elements.h"
#include "solder/ir/op_attributes.h"
#include "solder/ir/op_geometry.h"

namespace solder::reference {
namespace {

/// What the least, or the greatest, of no elements is.
template <class T>
T extreme(DType dtype, bool largest) {
  if constexpr (std::is_floating_point_v<T>) {
    return largest ? INFINITY : -INFINITY;
  } else {
    if (dtype == DType::boolean) return largest;
    const bool is_signed = round_to(dtype, -1) < 0;
    const T most = INT64_MAX >> (64 - bits(dtype) - (is_signed ? 0 : 1));
    return largest ? most : (is_signed ? -most - 1 : 0);
  }
}

template <class T>
Kernel reduce(KernelContext& context) {
  const Node& node = context.node();
  const std::optional<Slots> reduced = reduced_axes(signature_of(node));
  if (!reduced) return {};
  const Ints sizes = context.input_sizes(0);
  Ints kept = sizes;
  Ints summed = sizes;
  for (size_t axis = 0; axis < sizes.size(); ++axis) ((*reduced)[axis] ? kept : summed)[axis] = 1;

  T (*combine)(T, T) = plus;
  T start = 0;
  if (node.is("ReduceMin") || node.is("ReduceMax")) {
    combine = node.is("ReduceMin") ? least<T> : greatest<T>;
    start = extreme<T>(context.input_type(0).dtype, node.is("ReduceMin"));
  }
  if (node.is("ReduceProd")) {
    combine = times;
    start = 1;
  }
  const int64_t length = element_count(summed);
  const T divisor =
      node.is("ReduceMean") && (length > 0 || std::is_floating_point_v<T>) ? length : 1;
  return [=, x = Reader<T>(context, 0), y = Writer(context), strides = dense_strides(sizes)] {
    for (int64_t i = 0, count = element_count(kept); i < count; ++i) {
      const int64_t first = offset_of(i, kept, strides);
      T total = start;
      for (int64_t j = 0; j < length; ++j)
        total = combine(total, x[first + offset_of(j, summed, strides)]);
      y.set(i, total / divisor);
    }
  };
}

template <class T>
Kernel matmul(KernelContext& context) {
  const auto layout = Product::of_matmul(context.input_sizes(0), context.input_sizes(1));
  context.add_flops(layout.flops());
  return [layout, a = Reader<T>(context, 0), b = Reader<T>(context, 1), y = Writer(context),
          matrix = context.scratch<T>(layout.k * layout.n), row = context.scratch<T>(layout.n)] {
    const auto& [m, n, k, batch] = std::tie(layout.m, layout.n, layout.k, layout.batch);
    T* const right = matrix.get();
    T* const totals = row.get();
    for (int64_t item = 0, count = element_count(batch.sizes); item < count; ++item) {
      const int64_t a0 = offset_of(item, batch.sizes, batch.strides[0]);
      const int64_t b0 = offset_of(item, batch.sizes, batch.strides[1]);
      for (int64_t i = 0; i < k * n; ++i) right[i] = b[b0 + i];
      for (int64_t i = 0; i < m; ++i) {
        std::fill_n(totals, n, T{0});
        for (int64_t p = 0; p < k; ++p) {
          const T left = a[a0 + i * k + p];
          for (int64_t j = 0; j < n; ++j)
            totals[j] = plus(totals[j], times(left, right[p * n + j]));
        }
        for (int64_t j = 0; j < n; ++j) y.set((item * m + i) * n + j, totals[j]);
      }
    }
  };
}

Kernel softmax(KernelContext& context) {
  return
      [x = Reader<double>(context, 0), y = Writer(context),
       logarithm = context.node().is("LogSoftmax"),
       split = AxisSplit::of(context.input_sizes(0), context.attributes().as<attr::Axis>().axis)] {
        for (int64_t line = 0; line < split.outer * split.inner; ++line) {
          const auto at = [&](int64_t j) { return split.offset(line, j); };
          double top = -HUGE_VAL;
          double total = 0;
          for (int64_t j = 0; j < split.length; ++j) top = greatest(top, x[at(j)]);
          for (int64_t j = 0; j < split.length; ++j) total += std::exp(x[at(j)] - top);
          for (int64_t j = 0; j < split.length; ++j) {
            const double shifted = x[at(j)] - top;
            y.set(at(j), logarithm ? shifted - std::log(total) : std::exp(shifted) / total);
          }
        }
      };
}

Kernel layer_norm(KernelContext& context) {
  const Ints sizes = context.input_sizes(0);
  const int64_t axis = wrap_axis(context.attributes().as<attr::Axis>().axis, std::ssize(sizes));
  const AxisSplit rows = AxisSplit::of(sizes, axis, std::ssize(sizes));
  const auto broadcast_input = [&](size_t slot) {
    const Reader<double> values(context, slot);
    const Ints strides = values ? broadcast_strides(context.input_sizes(slot), sizes) : Ints();
    return [=](int64_t i) { return values ? values[offset_of(i, sizes, strides)] : 0; };
  };
  return
      [rows, x = Reader<double>(context, 0), scale = broadcast_input(1), shift = broadcast_input(2),
       y = Writer(context), means = Writer(context, 1), inverses = Writer(context, 2),
       epsilon = context.attributes().as<attr::Epsilon>().epsilon] {
        const auto length = static_cast<double>(rows.length);
        for (int64_t row = 0; row < rows.outer; ++row) {
          const int64_t first = row * rows.length;
          const int64_t last = first + rows.length;
          double sum = 0;
          double squares = 0;
          for (int64_t i = first; i < last; ++i) sum += x[i];
          const double mean = sum / length;
          for (int64_t i = first; i < last; ++i) squares += (x[i] - mean) * (x[i] - mean);
          const double inverse = 1 / std::sqrt(squares / length + epsilon);
          for (int64_t i = first; i < last; ++i)
            y.set(i, (x[i] - mean) * inverse * scale(i) + shift(i));
          means.set(row, mean);
          inverses.set(row, inverse);
        }
      };
}

}  // namespace

void add_summing_kernels(KernelTable& table) {
  for (const char* op : {"ReduceSum", "ReduceMean", "ReduceMin", "ReduceMax", "ReduceProd"}) {
    table.add(
        op, by_number_kind([]<class T>(KernelContext& context, T) { return reduce<T>(context); }));
  }
  table.add("MatMul",
            by_number_kind([]<class T>(KernelContext& context, T) { return matmul<T>(context); }));
  table.add("Softmax", softmax);
  table.add("LogSoftmax", softmax);
  table.add("LayerNormalization", layer_norm);
}

}  // namespace solder::reference
