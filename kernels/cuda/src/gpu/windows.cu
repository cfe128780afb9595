// Kernels that slide a window: what a convolution needs besides a matrix product, and pooling.
#include <cmath>

#include "reals.cuh"

namespace solder::cuda {
namespace {

struct Point {
  int along[3];
};

/// The `index`th point of a box whose sizes are that member of each axis.
__device__ __forceinline__ Point point_at(const Window& window, int Window::Axis::* size,
                                          int64_t index) {
  const Division last = divide(index, window.axes[2].*size);
  const Division rest = divide(last.quotient, window.axes[1].*size);
  return {{static_cast<int>(rest.quotient), static_cast<int>(rest.remainder),
           static_cast<int>(last.remainder)}};
}

struct Meeting {
  int64_t offset = 0;  ///< In a plane of the input.
  bool is_inside = true;
  bool is_within_pads = true;

  __device__ __forceinline__ Meeting(const Window& window, Point output, Point tap,
                                     bool is_transposed) {
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const Window::Axis& axis = window.axes[i];
      const int shift = tap.along[i] * axis.dilation - axis.before;
      int at = is_transposed ? output.along[i] - shift : output.along[i] * axis.stride + shift;
      if (is_transposed) at = at % axis.stride == 0 ? at / axis.stride : -1;
      is_inside = is_inside && at >= 0 && at < axis.input;
      is_within_pads = is_within_pads && at < axis.input + axis.after;
      offset = offset * axis.input + at;
    }
  }
};

/// Calls `body(tap, meeting)` for each tap of one output.
template <class Body>
__device__ __forceinline__ void for_taps(const Window& window, int64_t index, bool is_transposed,
                                         Body body) {
  const Point output = point_at(window, &Window::Axis::output, index);
  int64_t tap = 0;
  for (int i = 0; i < window.axes[0].kernel; ++i) {
    for (int j = 0; j < window.axes[1].kernel; ++j) {
#pragma unroll 1
      for (int k = 0; k < window.axes[2].kernel; ++k)
        body(tap++, Meeting(window, output, {{i, j, k}}, is_transposed));
    }
  }
}

__global__ void unfold(const __grid_constant__ Unfold a) {
  const Window& w = a.window;
  for_items(a.planes * w.taps * w.outputs, [&](int64_t i) {
    const Division output = divide(i, w.outputs);
    const Division tap = divide(output.quotient, w.taps);
    const Meeting meeting(w, point_at(w, &Window::Axis::output, output.remainder),
                          point_at(w, &Window::Axis::kernel, tap.remainder), false);
    put(a.y, i, meeting.is_inside ? get(a.x, tap.quotient * w.inputs + meeting.offset) : 0);
  });
}

__global__ void convolve(const __grid_constant__ DirectConvolution a) {
  const Window& w = a.window;
  for_items(a.batch * a.groups * a.width * w.outputs, [&](int64_t i) {
    const Division at = divide(i, w.outputs);
    const Division filter = divide(at.quotient, a.width);
    const int64_t group = divide(filter.quotient, a.groups).remainder;
    const int64_t x = filter.quotient * a.depth * w.inputs;
    const int64_t weights =
        (group * a.depth * a.width + filter.remainder * (a.is_transposed ? 1 : a.depth)) * w.taps;
    const int64_t weight_stride = (a.is_transposed ? a.width : 1) * w.taps;
    float total = a.bias ? get(a.bias, group * a.width + filter.remainder) : 0;
    for_taps(w, at.remainder, a.is_transposed, [&](int64_t tap, Meeting meeting) {
      for (int64_t c = 0; meeting.is_inside && c < a.depth; ++c)
        total += get(a.x, x + c * w.inputs + meeting.offset) *
                 get(a.w, weights + c * weight_stride + tap);
    });
    put(a.y, i, total);
  });
}

__global__ void pool(const __grid_constant__ Pool a) {
  const Window& w = a.window;
  const bool is_max = a.kind == Pool::Kind::max;
  for_items(a.planes * w.outputs, [&](int64_t i) {
    const Division at = divide(i, w.outputs);
    float total = is_max ? -INFINITY : 0;
    int counted = 0;
    int64_t place = -1;
    for_taps(w, at.remainder, false, [&](int64_t /*tap*/, Meeting meeting) {
      counted += a.kind == Pool::Kind::average ? meeting.is_inside : meeting.is_within_pads;
      if (!meeting.is_inside) return;
      const int64_t source = at.quotient * w.inputs + meeting.offset;
      const float x = get(a.x, source);
      if (!is_max) {
        total += x;
      } else if (x > total || std::isnan(x) || place < 0) {
        total = x;
        place = source;
      }
    });
    if (a.y) put(a.y, i, is_max ? total : total / static_cast<float>(counted));
    if (a.places) a.places[i] = place;
  });
}

__global__ void max_pool_grad(const __grid_constant__ MaxPoolGrad a) {
  const Window& w = a.window;
  for_items(a.planes * w.outputs, [&](int64_t i) {
    const Division at = divide(i, w.outputs);
    float total = 0;
    for_taps(w, at.remainder, true, [&](int64_t /*tap*/, Meeting meeting) {
      const int64_t source = at.quotient * w.inputs + meeting.offset;
      if (meeting.is_inside && a.places[source] == i) total += get(a.dy, source);
    });
    put(a.dx, i, total);
  });
}

}  // namespace

void launch(Stream stream, const MaxPoolGrad& args) {
  start_items(stream, max_pool_grad, args.planes * args.window.outputs, args);
}

void launch(Stream stream, const Unfold& args) {
  start_items(stream, unfold, args.planes * args.window.taps * args.window.outputs, args);
}

void launch(Stream stream, const DirectConvolution& args) {
  start_items(stream, convolve, args.batch * args.groups * args.width * args.window.outputs, args);
}

void launch(Stream stream, const Pool& args) {
  start_items(stream, pool, args.planes * args.window.outputs, args);
}

}  // namespace solder::cuda
