// Max pooling with the channels last. oneDNN's passes over a NaN, and never gives -infinity.
#include <array>

#include "machine.h"
#include "solder/ir/op_geometry.h"

namespace solder::cpu {
namespace {

/// For each output along an axis, how far into an image the taps lie that miss the padding.
using TapsInside = std::vector<Ints>;

TapsInside taps_inside(const WindowAxis& axis, int64_t step) {
  TapsInside taps(axis.output);
  for (int64_t output = 0; output < axis.output; ++output) {
    const int64_t first = output * axis.stride - axis.before;
    const int64_t end = std::min(first + axis.reach(), axis.input);
    for (int64_t at = first; at < end; at += axis.dilation) {
      if (at >= 0) taps[output].push_back(at * step);
    }
  }
  return taps;
}

}  // namespace

Kernel pool_maxima(const Machine& machine, KernelContext& context) {
  std::array<TapsInside, 3> taps;
  std::vector<WindowAxis> axes = window_of(context.node());
  axes.insert(axes.begin(), taps.size() - axes.size(), WindowAxis());
  const int64_t channels = context.input_sizes(0).back();
  int64_t image = channels;
  int64_t most_taps = 1;
  for (size_t i = taps.size(); i-- > 0;) {
    taps[i] = taps_inside(axes[i], image);
    image *= axes[i].input;
    most_taps *= std::min(axes[i].kernel, axes[i].input);
  }
  // Each thread's list has cache lines of its own.
  const int64_t list_size = most_taps + 16;
  return
      [=, depth = axes[0].output, height = axes[1].output, width = axes[2].output,
       batch = context.input_sizes(0)[0], x = context.input<float>(0), y = context.output<float>(),
       lists = context.scratch<int64_t>(machine.threads * list_size)] {
        const auto pool_row = [&](int64_t row, int64_t* offsets) {
          const Ints& planes = taps[0][row / height % depth];
          const Ints& lines = taps[1][row % height];
          const float* const from = x.get() + row / height / depth * image;
          float* to = y.get() + row * width * channels;
          for (const Ints& columns : taps[2]) {
            int64_t* end = offsets;
            for (const int64_t plane : planes) {
              for (const int64_t line : lines) {
                for (const int64_t column : columns) *end++ = plane + line + column;
              }
            }
            machine.vector->greatest_of_rows(from, {offsets, end}, channels, to);
            to += channels;
          }
        };
        machine.for_ranges(batch * depth * height, width * channels * most_taps,
                           [&](int64_t begin, int64_t end, int64_t part) {
                             for (int64_t row = begin; row < end; ++row)
                               pool_row(row, lists.get() + part * list_size);
                           });
      };
}

}  // namespace solder::cpu
