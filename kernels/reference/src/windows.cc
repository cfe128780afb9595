// Convolutions and pooling, over any number of spatial axes.
#include <cmath>

#include "elements.h"
#include "solder/ir/op_attributes.h"
#include "solder/ir/op_geometry.h"

namespace solder::reference {
namespace {

class Window {
 public:
  explicit Window(const Node& node)
      : axes_(window_of(node)), is_transposed_(node.is("ConvTranspose")) {
    for (const WindowAxis& axis : axes_) {
      inputs *= axis.input;
      outputs *= axis.output;
      taps *= axis.kernel;
    }
  }

  struct Source {
    int64_t offset = 0;  ///< In a plane of the input.
    int64_t column_major = 0;
    bool is_inside = true;
    bool is_within_pads = true;
  };

  Source source(int64_t output, int64_t tap) const {
    Source s;
    int64_t stride = 1;
    for (auto axis = axes_.rbegin(); axis != axes_.rend(); ++axis) {
      const int64_t o = output % axis->output;
      const int64_t shift = tap % axis->kernel * axis->dilation - axis->before;
      const int64_t at = is_transposed_ ? (o - shift) / axis->stride : o * axis->stride + shift;
      s.is_inside = s.is_inside && at >= 0 && at < axis->input &&
                    (!is_transposed_ || (o - shift) % axis->stride == 0);
      s.is_within_pads = s.is_within_pads && at < axis->input + axis->after;
      s.offset += at * stride;
      s.column_major = s.column_major * axis->input + at;
      stride *= axis->input;
      output /= axis->output;
      tap /= axis->kernel;
    }
    return s;
  }

  int64_t inputs = 1, outputs = 1, taps = 1;  // In a plane.

 private:
  std::vector<WindowAxis> axes_;
  bool is_transposed_;
};

Kernel convolve(KernelContext& context) {
  const Window window(context.node());
  const int64_t groups = context.attributes().as<attr::Convolution>().group;
  const int64_t filters = context.output_sizes()[1];
  const int64_t depth = context.input_sizes(0)[1] / groups;
  const int64_t width = filters / groups;
  return [=, x = Reader<double>(context, 0), w = Reader<double>(context, 1),
          b = Reader<double>(context, 2), y = Writer(context),
          count = element_count(context.output_sizes()),
          is_transposed = context.node().is("ConvTranspose")] {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t filter = i / window.outputs % filters;
      const int64_t group = filter / width;
      const int64_t first_plane = (i / window.outputs / filters * groups + group) * depth;
      double total = b ? b[filter] : 0;
      for (int64_t tap = 0; tap < window.taps; ++tap) {
        const Window::Source source = window.source(i % window.outputs, tap);
        for (int64_t c = 0; source.is_inside && c < depth; ++c) {
          const int64_t pair =
              is_transposed ? (group * depth + c) * width + filter % width : filter * depth + c;
          total +=
              x[(first_plane + c) * window.inputs + source.offset] * w[pair * window.taps + tap];
        }
      }
      y.set(i, total);
    }
  };
}

// As in PyTorch, the place is that of the last NaN, or else of the first greatest element.
Kernel max_pool(KernelContext& context) {
  const Window window(context.node());
  return [=, x = Reader<double>(context, 0), y = Writer(context), places = Writer(context, 1),
          planes = AxisSplit::of(context.input_sizes(0), 0, 2).length,
          by_columns = context.attributes().as<attr::MaxPool>().storage_order] {
    for (int64_t i = 0; i < planes * window.outputs; ++i) {
      const int64_t first = i / window.outputs * window.inputs;
      double best = -HUGE_VAL;
      int64_t place = -1;
      for (int64_t tap = 0; tap < window.taps; ++tap) {
        const Window::Source source = window.source(i % window.outputs, tap);
        if (!source.is_inside) continue;
        const double value = x[first + source.offset];
        if (!(value > best || std::isnan(value) || place < 0)) continue;
        best = value;
        place = first + (by_columns ? source.column_major : source.offset);
      }
      y.set(i, best);
      places.set(i, place);
    }
  };
}

Kernel sum_pool(KernelContext& context) {
  const Window window(context.node());
  const auto p = static_cast<double>(context.attributes().as<attr::LpPool>().p);
  return
      [=, x = Reader<double>(context, 0), y = Writer(context),
       count = element_count(context.output_sizes()), averages = context.node().is("AveragePool"),
       counts_pads = context.attributes().as<attr::AveragePool>().count_include_pad] {
        for (int64_t i = 0; i < count; ++i) {
          double total = 0;
          double counted = 0;
          for (int64_t tap = 0; tap < window.taps; ++tap) {
            const Window::Source source = window.source(i % window.outputs, tap);
            counted += counts_pads ? source.is_within_pads : source.is_inside;
            if (!source.is_inside) continue;
            const double value = x[i / window.outputs * window.inputs + source.offset];
            total += averages ? value : std::pow(std::abs(value), p);
          }
          y.set(i, averages ? total / counted : std::pow(total, 1 / p));
        }
      };
}

}  // namespace

void add_window_kernels(KernelTable& table) {
  const auto add = [&](const char* op, Kernel (*make)(KernelContext&)) {
    table.add(op, [make](KernelContext& context) {
      return context.attributes().has(kChannelsLast) ? Kernel() : make(context);
    });
  };
  add("Conv", convolve);
  add("ConvTranspose", convolve);
  add("MaxPool", max_pool);
  add("AveragePool", sum_pool);
  add("LpPool", sum_pool);
}

}  // namespace solder::reference
