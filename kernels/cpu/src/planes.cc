// Depthwise convolution and max pooling, one plane at a time. They do so little for each element
// that putting the channels last for oneDNN would cost more than the op.
#include <cmath>

#include "machine.h"
#include "solder/ir/op_attributes.h"
#include "solder/ir/op_geometry.h"

namespace solder::cpu {
namespace {

/// A copy of a plane with its padding, in which each row is dealt into one run for each column of a
/// stride. Each tap then reads neighbouring outputs' elements from neighbouring places.
class PaddedPlane {
 public:
  explicit PaddedPlane(const std::vector<WindowAxis>& axes)
      : down_(axes[0]),
        across_(axes[1]),
        run_(across_.output + (across_.reach() - 1) / across_.stride),
        rows_((down_.output - 1) * down_.stride + down_.reach()) {}

  int64_t size() const { return rows_ * row_size() + kStencilOverrun; }
  int64_t start_of(int64_t output_row) const { return output_row * down_.stride * row_size(); }
  Ints taps() const {
    Ints offsets;
    for (int64_t i = 0; i < down_.reach(); i += down_.dilation) {
      for (int64_t j = 0; j < across_.reach(); j += across_.dilation)
        offsets.push_back(i * row_size() + j % across_.stride * run_ + j / across_.stride);
    }
    return offsets;
  }

  /// Leaves the padding as it is.
  void fill(const VectorKernels& vector, const float* x, float* copy) const {
    const int64_t stride = across_.stride;
    for (int64_t column = 0; column < std::min(stride, across_.input); ++column) {
      const int64_t place = (column + across_.before) / stride;
      const int64_t count = std::min((across_.input - column + stride - 1) / stride, run_ - place);
      float* const to = copy + (column + across_.before) % stride * run_ + place;
      for (int64_t row = 0; count > 0 && row < std::min(down_.input, rows_ - down_.before); ++row)
        vector.pick(x + row * across_.input + column, stride, count,
                    to + (row + down_.before) * row_size());
    }
  }

 private:
  int64_t row_size() const { return across_.stride * run_; }

  WindowAxis down_, across_;
  int64_t run_, rows_;
};

}  // namespace

bool slides_over_planes(const Node& node) {
  if (!node.is("Conv") && !(node.is("MaxPool") && !node.output(1))) return false;
  const Type& x = node.input(0)->type();
  if (x.dtype != DType::float32 || x.rank() != 4 || node.attributes().has(kChannelsLast))
    return false;
  const Ints y = node.output()->type().sizes();
  if (node.is("Conv") &&
      (x.dim(1) != y[1] || node.attributes().as<attr::Convolution>().group != y[1]))
    return false;
  const auto is_modest = [](const WindowAxis& a) {
    return a.before >= 0 && a.stride <= a.input && a.reach() <= 2 * a.input;
  };
  return element_count(y) > 0 && std::ranges::all_of(window_of(node), is_modest);
}

Kernel slide_over_planes(const Machine& machine, KernelContext& context) {
  const PaddedPlane padded(window_of(context.node()));
  const AxisSplit from = AxisSplit::of(context.input_sizes(0), 0, 2);
  const Ints sizes = context.output_sizes();
  const In w = context.optional_input<float>(1);
  const Ints taps = padded.taps();
  if (w) context.add_flops(2 * static_cast<double>(element_count(sizes) * std::ssize(taps)));
  return [=, x = context.input<float>(0), bias = context.optional_input<float>(2),
          y = context.output<float>(),
          copies = context.scratch<float>(machine.threads * padded.size())] {
    machine.for_ranges(from.length, from.inner, [&](int64_t begin, int64_t end, int64_t part) {
      float* const copy = copies.get() + part * padded.size();
      const float nothing = w ? 0 : -INFINITY;
      std::fill_n(copy, padded.size(), nothing);
      for (int64_t plane = begin; plane < end; ++plane) {
        const int64_t channel = plane % sizes[1];
        const Stencil stencil{taps.data(), w ? w.get() + channel * std::ssize(taps) : nullptr,
                              std::ssize(taps), bias ? bias.get()[channel] : nothing};
        padded.fill(*machine.vector, x.get() + plane * from.inner, copy);
        for (int64_t row = 0; row < sizes[2]; ++row)
          machine.vector->stencil(stencil, copy + padded.start_of(row), sizes[3],
                                  y.get() + (plane * sizes[2] + row) * sizes[3]);
      }
    });
  };
}

}  // namespace solder::cpu
