// Convolutions and pooling.
#include <algorithm>

#include "gpu.h"
#include "solder/ir/gradient.h"
#include "solder/ir/op_attributes.h"
#include "solder/ir/op_geometry.h"

namespace solder::cuda {
namespace {

/// Empty if it has more than three axes, or one whose coordinates do not fit an int.
std::optional<Window> window_for(const Node& node) {
  const std::vector<WindowAxis> axes = window_of(node);
  if (axes.size() > 3 || node.attributes().has(kChannelsLast)) return std::nullopt;
  Window window;
  Window::Axis* to = std::end(window.axes) - axes.size();
  for (const WindowAxis& a : axes) {
    if (std::max({a.input, a.output, a.reach(), a.before, a.after}) > INT32_MAX / 4)
      return std::nullopt;
    const auto narrow = [](auto... numbers) { return Window::Axis{static_cast<int>(numbers)...}; };
    *to++ = narrow(a.input, a.output, a.kernel, a.stride, a.dilation, a.before, a.after);
    window.inputs *= a.input;
    window.outputs *= a.output;
    window.taps *= a.kernel;
  }
  return window;
}

/// A depthwise or transposed convolution is direct. Any other is a product with the unfolded input.
Kernel convolve(const Gpu& gpu, KernelContext& context) {
  const std::optional<Window> found = window_for(context.node());
  if (!found) return {};
  const Window& window = *found;
  const int64_t batch = context.input_sizes(0)[0];
  const int64_t groups = context.attributes().as<attr::Convolution>().group;
  const int64_t depth = context.input_sizes(0)[1] / groups;
  const int64_t width = context.output_sizes()[1] / groups;
  In x = context.input<float>(0);
  const In w = context.input<float>(1);
  const In bias = context.optional_input<float>(2);
  const Out y = context.output<float>();
  if (const bool is_transposed = context.node().is("ConvTranspose"); is_transposed || depth == 1) {
    return gpu.kernel([=] {
      return DirectConvolution{typed(x),      typed(w), typed(bias), typed(y), window,
                               is_transposed, batch,    groups,      depth,    width};
    });
  }

  std::vector<Kernel> steps;
  const auto is_pointwise = [](const Window::Axis& a) {
    return a.kernel == 1 && a.stride == 1 && a.input == a.output;
  };
  const int64_t k = depth * window.taps;
  const int64_t n = window.outputs;
  if (!std::ranges::all_of(window.axes, is_pointwise)) {
    const Out unfolded = context.scratch(x.dtype(), batch * groups * k * n);
    steps.push_back(gpu.kernel(
        [=] { return Unfold{typed(x), typed(unfolded), window, batch * groups * depth}; }));
    x = unfolded;
  }
  const Product product{.m = width,
                        .n = n,
                        .k = k,
                        .batch = {{batch, groups}, {{0, width * k}, {groups * k * n, k * n}}}};
  steps.push_back(make_block_steps(gpu)->product(context, product, w, x, {y}));
  if (bias) {
    const int64_t filters = groups * width;
    steps.push_back(
        gpu.kernel([=, rows = *walk_of<3>({{batch, filters}, {{filters * n, n}, {0, 1}}})] {
          return Map{Scalar::add, {typed(y), typed(bias)}, {false, true}, typed(y), rows, n};
        }));
  }
  return in_sequence(std::move(steps));
}

Kernel pool(const Gpu& gpu, KernelContext& context) {
  const std::optional<Window> window = window_for(context.node());
  if (!window ||
      (context.node().output(1) && context.attributes().as<attr::MaxPool>().storage_order))
    return {};
  Pool::Kind kind = Pool::Kind::max;
  if (context.node().is("AveragePool"))
    kind = context.attributes().as<attr::AveragePool>().count_include_pad
               ? Pool::Kind::average_with_pads
               : Pool::Kind::average;
  return gpu.kernel([kind, window = *window, x = context.input<float>(0),
                     y = context.output<float>(), places = context.output<int64_t>(1),
                     planes = AxisSplit::of(context.input_sizes(0), 0, 2).length] {
    return Pool{kind, typed(x), typed(y), window, planes, places.get()};
  });
}

/// Finds the maxima again, and then each input looks for itself in the windows that it is in.
Kernel max_pool_grad(const Gpu& gpu, KernelContext& context) {
  const std::optional<Window> forward = window_for(context.node());
  if (!forward) return {};
  Window backward = *forward;
  std::swap(backward.inputs, backward.outputs);
  for (Window::Axis& axis : backward.axes) std::swap(axis.input, axis.output);
  const int64_t planes = AxisSplit::of(context.output_sizes(), 0, 2).length;
  const Buffer<int64_t> places = context.scratch<int64_t>(planes * forward->outputs);
  return in_sequence({gpu.kernel([=, x = context.input<float>(GradLayout::of(context.node()).x())] {
                        return Pool{Pool::Kind::max, typed(x), {}, *forward, planes, places.get()};
                      }),
                      gpu.kernel([=, dy = context.input<float>(0), dx = context.output<float>()] {
                        return MaxPoolGrad{typed(dy), places.get(), typed(dx), backward, planes};
                      })});
}

}  // namespace

void add_window_kernels(const Kernels& kernels) {
  kernels.add_real("Conv", convolve);
  kernels.add_real("ConvTranspose", convolve);
  kernels.add_real("MaxPool", pool);
  kernels.add_real("MaxPoolGrad", max_pool_grad);
  kernels.add_real("AveragePool", pool);
}

}  // namespace solder::cuda
