// Resize, max pooling and the gradients of those and of average pooling. oneDNN's max pooling
// passes over a NaN, and never gives -infinity.
#include <cmath>

#include "machine.h"
#include "solder/kernels/filter.h"

namespace solder::cpu {
namespace {

/// The taps of a `Line`.
struct Taps {
  Ints starts = {0}, offsets;
  std::vector<float> weights;

  void add(int64_t offset, double weight) {
    offsets.push_back(offset);
    weights.push_back(static_cast<float>(weight));
  }
  void end_place() { starts.push_back(std::ssize(offsets)); }
  Line line(Filter::Kind kind, int64_t first, int64_t count, int64_t inner) const {
    return {starts.data() + first, offsets.data(),
            kind == Filter::Kind::max ? nullptr : weights.data(), count, inner};
  }
};

/// A filter as two: its first two axes take whole rows of the operand, and its last goes along one.
struct RowFilter {
  Filter::Kind kind;
  int64_t outer, inner, inputs, outputs;
  int64_t rows, row_length, columns;  // The second is of the operand.
  Taps down, along;                   // Offsets count elements.

  explicit RowFilter(const Filter& f)
      : kind(f.kind),
        outer(f.outer),
        inner(f.inner),
        inputs(f.inputs()),
        outputs(f.outputs()),
        rows(f.axes[0].output() * f.axes[1].output()),
        row_length(f.axes[2].input * f.inner),
        columns(f.axes[2].output()) {
    for (int64_t row = 0; row < rows; down.end_place(), ++row) {
      for (const FilterAxis::Tap& a : f.axes[0].taps_of(row / f.axes[1].output())) {
        for (const FilterAxis::Tap& b : f.axes[1].taps_of(row % f.axes[1].output()))
          down.add((a.index * f.axes[1].input + b.index) * row_length, a.weight * b.weight);
      }
    }
    for (int64_t column = 0; column < columns; along.end_place(), ++column) {
      for (const FilterAxis::Tap& tap : f.axes[2].taps_of(column))
        along.add(tap.index * inner, tap.weight);
    }
  }

  /// Calls `work(image, row, part)` for each row of the result.
  template <class Work>
  void for_rows(const Machine& machine, const Work& work) const {
    machine.for_ranges(outer * rows, std::max(row_length, columns * inner),
                       [&](int64_t begin, int64_t end, int64_t part) {
                         for (int64_t i = begin; i < end; ++i) work(i / rows, i % rows, part);
                       });
  }

  /// Calls `take(offset)` for each tap of one place, in the order of the operand.
  template <class Take>
  void for_taps(int64_t row, int64_t column, const Take& take) const {
    for (int64_t i = down.starts[row]; i < down.starts[row + 1]; ++i) {
      for (int64_t j = along.starts[column]; j < along.starts[column + 1]; ++j)
        take(down.offsets[i] + along.offsets[j]);
    }
  }
};

Kernel values(const Machine& machine, KernelContext& context, const RowFilter& f) {
  const int64_t room = f.row_length + 16;  // Each part's has cache lines of its own.
  return [=, x = context.input<float>(0), y = context.output<float>(),
          lines = context.scratch<float>(machine.threads * room)] {
    f.for_rows(machine, [&](int64_t image, int64_t row, int64_t part) {
      float* const line = lines.get() + part * room;
      machine.vector->filter(f.down.line(f.kind, row, 1, f.row_length),
                             x.get() + image * f.inputs * f.inner, line);
      machine.vector->filter(f.along.line(f.kind, 0, f.columns, f.inner), line,
                             y.get() + (image * f.rows + row) * f.columns * f.inner);
    });
  };
}

/// That of the last NaN, or else of the first greatest element.
Kernel places_of_maxima(const Machine& machine, KernelContext& context, const RowFilter& f) {
  return [=, x = context.input<float>(0), y = context.output<float>(),
          places = context.output<int64_t>(1)] {
    f.for_rows(machine, [&](int64_t image, int64_t row, int64_t) {
      for (int64_t column = 0; column < f.columns; ++column) {
        const int64_t first = ((image * f.rows + row) * f.columns + column) * f.inner;
        float* const best = std::fill_n(y.get() + first, f.inner, -INFINITY) - f.inner;
        int64_t* const place = std::fill_n(places.get() + first, f.inner, -1) - f.inner;
        f.for_taps(row, column, [&](int64_t offset) {
          const float* const from = x.get() + image * f.inputs * f.inner + offset;
          int64_t own = image * f.inner * f.inputs + offset / f.inner;
          for (int64_t i = 0; i < f.inner; ++i, own += f.inputs) {
            const bool wins = from[i] > best[i] || std::isnan(from[i]) || place[i] < 0;
            best[i] = wins ? from[i] : best[i];
            place[i] = wins ? own : place[i];
          }
        });
      }
    });
  };
}

Kernel routed_sums(const Machine& machine, KernelContext& context, const RowFilter& f) {
  return [=, dy = context.input<float>(0), places = context.input<int64_t>(kPlacesOfMaxima),
          dx = context.output<float>()] {
    f.for_rows(machine, [&](int64_t image, int64_t row, int64_t) {
      for (int64_t column = 0; column < f.columns; ++column) {
        const int64_t spot = row * f.columns + column;
        float* const to =
            std::fill_n(dx.get() + (image * f.outputs + spot) * f.inner, f.inner, 0.0F) - f.inner;
        f.for_taps(row, column, [&](int64_t offset) {
          const float* const from = dy.get() + image * f.inputs * f.inner + offset;
          const int64_t* const goal = places.get() + image * f.inputs * f.inner + offset;
          int64_t own = image * f.inner * f.outputs + spot;
          for (int64_t i = 0; i < f.inner; ++i, own += f.outputs)
            to[i] += goal[i] == own ? from[i] : 0;
        });
      }
    });
  };
}

}  // namespace

Kernel filter_kernel(const Machine& machine, KernelContext& context) {
  const Node& node = context.node();
  if (!node.input(0) || node.input(0)->dtype() != DType::float32 || !node.output()) return {};
  const std::optional<Filter> filter =
      Filter::of(*node.def(), signature_of(node), node.output(1) ? 1 : 0);
  if (!filter) return {};
  const RowFilter by_rows(*filter);
  if (filter->kind == Filter::Kind::place) return places_of_maxima(machine, context, by_rows);
  if (filter->kind == Filter::Kind::routed) return routed_sums(machine, context, by_rows);
  return values(machine, context, by_rows);
}

void add_filter_kernels(const Kernels& kernels) {
  for (const char* op : {"Resize", "ResizeGrad", "MaxPoolGrad", "AveragePoolGrad"})
    kernels.add_for_any_type(op, filter_kernel);
}

}  // namespace solder::cpu
