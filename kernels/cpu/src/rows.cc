// Kernels that work along an axis: softmax, sums and maxima.
#include <numeric>

#include "machine.h"
#include "solder/ir/op_attributes.h"

namespace solder::cpu {
namespace {

Kernel softmax(const Machine& machine, KernelContext& context) {
  const auto split =
      AxisSplit::of(context.input_sizes(0), context.attributes().as<attr::Axis>().axis);
  if (split.inner != 1) return {};
  return [machine, split, x = context.input<float>(0), y = context.output<float>()] {
    machine.for_ranges(split.outer, split.length, [&](int64_t begin, int64_t end, int64_t) {
      for (int64_t at = begin * split.length; at < end * split.length; at += split.length) {
        machine.vector->softmax(x.get() + at, split.length, y.get() + at);
      }
    });
  };
}

Kernel softmax_grad(const Machine& machine, KernelContext& context) {
  const auto split =
      AxisSplit::of(context.input_sizes(0), context.attributes().as<attr::Axis>().axis);
  if (split.inner != 1) return {};
  return [machine, split, dy = context.input<float>(0), y = context.input<float>(1),
          dx = context.output<float>()] {
    machine.for_ranges(split.outer, split.length, [&](int64_t begin, int64_t end, int64_t) {
      for (int64_t at = begin * split.length; at < end * split.length; at += split.length) {
        std::copy_n(dy.get() + at, split.length, dx.get() + at);
        machine.vector->softmax_grad(y.get() + at, split.length, dx.get() + at);
      }
    });
  };
}

/// The reduced axes are the last ones.
Kernel sum_rows(const Machine& machine, KernelContext& context, AxisSplit split, double divisor) {
  const int64_t pieces = split.outer == 1 ? machine.parts(split.length) : 1;
  return [=, x = context.input<float>(0), y = context.output<float>(),
          sums = context.scratch<double>(split.outer * pieces)] {
    machine.for_ranges(
        split.outer * pieces, split.length / pieces, [&](int64_t begin, int64_t end, int64_t) {
          for (int64_t i = begin; i < end; ++i) {
            const int64_t first = split.length * i / pieces;
            sums.get()[i] =
                machine.vector->sum(x.get() + first, split.length * (i + 1) / pieces - first);
          }
        });
    for (int64_t row = 0; row < split.outer; ++row) {
      const double* first = sums.get() + row * pieces;
      y.get()[row] = static_cast<float>(std::accumulate(first, first + pieces, 0.0) / divisor);
    }
  };
}

Kernel sum_columns(const Machine& machine, KernelContext& context, AxisSplit split,
                   double divisor) {
  return [=, x = context.input<float>(0), y = context.output<float>()] {
    machine.for_ranges(
        split.outer * split.inner, split.length, [&](int64_t begin, int64_t end, int64_t) {
          // Sums of a few rows at a time keep the rounding error of a long column small.
          constexpr int64_t kWidth = 1024;
          constexpr int64_t kRun = 256;
          float run[kWidth];
          for (int64_t count = 0; begin < end; begin += count) {
            const int64_t column = begin % split.inner;
            count = std::min({kWidth, end - begin, split.inner - column});
            const float* top = x.get() + (begin - column) * split.length + column;
            float* total = y.get() + begin;
            std::fill_n(total, count, 0.0F);
            for (int64_t first = 0; first < split.length; first += kRun) {
              std::fill_n(run, count, 0.0F);
              for (int64_t row = first; row < std::min(first + kRun, split.length); ++row) {
                machine.vector->accumulate(top + row * split.inner, count, run);
              }
              machine.vector->accumulate(run, count, total);
            }
            const auto by = static_cast<float>(divisor);
            machine.vector->binary(Binary::div, total, 1, &by, 0, count, total);
          }
        });
  };
}

Kernel reduce(const Machine& machine, KernelContext& context) {
  const std::optional<AxisSplit> split = reduction_split(context);
  if (!split) return {};
  const double divisor = context.node().is("ReduceMean") ? static_cast<double>(split->length) : 1;
  return (split->inner == 1 ? sum_rows : sum_columns)(machine, context, *split, divisor);
}

Kernel row_maxima(const Machine& machine, KernelContext& context) {
  const std::optional<AxisSplit> split = reduction_split(context);
  if (!split || split->inner != 1) return {};
  return [machine, rows = *split, x = context.input<float>(0), y = context.output<float>()] {
    machine.for_ranges(rows.outer, rows.length, [&](int64_t begin, int64_t end, int64_t) {
      for (int64_t row = begin; row < end; ++row)
        y.get()[row] = machine.vector->greatest(x.get() + row * rows.length, rows.length);
    });
  };
}

}  // namespace

void add_row_kernels(const Kernels& kernels) {
  kernels.add("Softmax", softmax);
  kernels.add("SoftmaxGrad", softmax_grad);
  kernels.add("ReduceSum", reduce);
  kernels.add("ReduceMean", reduce);
  kernels.add("ReduceMax", row_maxima);
}

}  // namespace solder::cpu
