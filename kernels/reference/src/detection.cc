// Kernels on the boxes of an object detector. They place boxes in float32, as other runtimes do,
// since a last bit may decide a comparison or a count.
#include <array>
#include <cmath>
#include <span>

#include "elements.h"
#include "solder/ir/detection_ops.h"
#include "solder/ir/gradient.h"

namespace solder::reference {
namespace {

struct Box {
  std::array<float, 2> low, high;

  static Box at(const Reader<double>& boxes, int64_t index, bool is_centred) {
    Box box{};
    for (int64_t k = 0; k < 2; ++k) {
      const auto a = static_cast<float>(boxes[4 * index + k]);
      const auto b = static_cast<float>(boxes[4 * index + k + 2]);
      box.low[k] = is_centred ? a - b / 2 : std::min(a, b);
      box.high[k] = is_centred ? a + b / 2 : std::max(a, b);
    }
    return box;
  }

  float area() const { return (high[0] - low[0]) * (high[1] - low[1]); }

  /// The intersection over the union.
  float overlap(const Box& other) const {
    const auto side = [&](size_t k) {
      return std::max(std::min(high[k], other.high[k]) - std::max(low[k], other.low[k]), 0.0F);
    };
    const float shared = side(0) * side(1);
    return shared > 0 ? shared / (area() + other.area() - shared) : 0;
  }
};

/// An optional input of one element.
auto setting_at(KernelContext& context, size_t slot, double absent) {
  const bool is_given = context.node().input(slot) && element_count(context.input_sizes(slot)) > 0;
  return [=, x = Reader<double>(context, slot)] { return is_given ? x[0] : absent; };
}

Kernel surviving_boxes(KernelContext& context) {
  if (!is_all_numeric(context.node())) return {};
  const Ints sizes = context.input_sizes(1);
  const int64_t count = sizes[2];
  return [sizes, count, boxes = Reader<double>(context, 0), scores = Reader<double>(context, 1),
          most = setting_at(context, 2, 0), overlap = setting_at(context, 3, 0),
          lowest = setting_at(context, 4, std::nan("")), y = context.output<int64_t>(),
          is_centred = context.attributes().as<attr::Suppression>().center_point_box,
          ranking = context.scratch<std::pair<double, int64_t>>(count),
          kept = context.scratch<Box>(count)] {
    const double limit = overlap(), threshold = lowest();
    if (!(limit >= 0 && limit <= 1)) fail("an IoU threshold of {} is not in [0, 1]", limit);
    std::fill_n(y.get(), element_count(sizes), -1);
    for (int64_t line = 0; line < sizes[0] * sizes[1]; ++line) {
      auto* end = ranking.get();
      for (int64_t i = 0; i < count; ++i) {
        const double score = scores[line * count + i];
        if (!std::isnan(score) && !(score <= threshold)) *end++ = {-score, i};
      }
      std::ranges::sort(std::span(ranking.get(), end));
      int64_t found = 0;
      for (auto* next = ranking.get(); next != end && static_cast<double>(found) < most(); ++next) {
        const Box box = Box::at(boxes, line / sizes[1] * count + next->second, is_centred);
        const auto hides = [&](const Box& better) { return better.overlap(box) > limit; };
        if (std::any_of(kept.get(), kept.get() + found, hides)) continue;
        kept.get()[found] = box;
        y.get()[line * count + found++] = next->second;
      }
    }
  };
}

/// The bins of a box along one axis.
struct RoiAxis {
  float start = 0, bin = 0;
  int64_t samples = 0, size = 0;

  struct Corner {
    int64_t pixel = 0;
    double weight = 0;
  };

  /// The two pixels around a sample. Both weigh nothing if that is outside the image.
  std::array<Corner, 2> corners(int64_t which, int64_t sample) const {
    const float place = start + static_cast<float>(which) * bin +
                        (static_cast<float>(sample) + 0.5F) * bin / static_cast<float>(samples);
    if (!(place >= -1 && place <= static_cast<float>(size))) return {};
    const double inside = std::clamp<double>(place, 0, static_cast<double>(size - 1));
    const auto low = static_cast<int64_t>(inside);
    const double rest = inside - static_cast<double>(low);
    return {{{low, 1 - rest}, {std::min(low + 1, size - 1), rest}}};
  }
};

/// The operands of a RoiAlign, from slot `first` on.
class RoiBins {
 public:
  RoiBins(KernelContext& context, size_t first)
      : a_(context.attributes().as<attr::RoiAlign>()),
        sizes_(context.input_sizes(first)),
        count_(context.input_sizes(first + 1)[0]),
        boxes_(context, first + 1),
        images_(context, first + 2) {
    const std::string& placing = a_.coordinate_transformation_mode;
    if (a_.mode != "avg" && a_.mode != "max") fail("there is no mode '{}'", a_.mode);
    if (placing != "half_pixel" && placing != "output_half_pixel")
      fail("there is no coordinate_transformation_mode '{}'", placing);
    if (sizes_[2] == 0 || sizes_[3] == 0) fail("its image has no pixels");
  }

  bool averages() const { return a_.mode == "avg"; }
  int64_t channels() const { return sizes_[1]; }
  int64_t pixels() const { return sizes_[2] * sizes_[3]; }
  int64_t bins() const { return a_.output_height * a_.output_width; }

  /// For each bin, calls `take(bin, pixel, weight)` with each corner of each sample, and then
  /// `finish(bin)`. Both offsets are of the first channel. An average's weights are its shares.
  template <class Take, class Finish>
  void walk(Take take, Finish finish) const {
    for (int64_t box = 0; box < count_; ++box) {
      if (images_[box] < 0 || images_[box] >= sizes_[0])
        fail("a box is of image {}, but there are {}", images_[box], sizes_[0]);
      const int64_t image = images_[box] * channels() * pixels();
      const RoiAxis down = axis(4 * box + 1, a_.output_height, sizes_[2]);
      const RoiAxis across = axis(4 * box, a_.output_width, sizes_[3]);
      const int64_t samples = down.samples * across.samples;
      const double share = averages() ? 1 / static_cast<double>(std::max<int64_t>(samples, 1)) : 1;
      for (int64_t i = 0; i < bins(); ++i) {
        const int64_t bin = box * channels() * bins() + i;
        for (int64_t k = 0; k < samples; ++k) {
          const auto columns = across.corners(i % a_.output_width, k % across.samples);
          for (const auto& row : down.corners(i / a_.output_width, k / across.samples)) {
            for (const auto& column : columns)
              take(bin, image + row.pixel * sizes_[3] + column.pixel,
                   share * row.weight * column.weight);
          }
        }
        finish(bin);
      }
    }
  }

 private:
  RoiAxis axis(int64_t coordinate, int64_t bins, int64_t size) const {
    constexpr float kMostSamples = 1 << 15;
    const bool is_centred = a_.coordinate_transformation_mode == "half_pixel";
    const auto edge = [&](int64_t at) {
      return static_cast<float>(boxes_[at]) * a_.spatial_scale - (is_centred ? 0.5F : 0);
    };
    const float extent = edge(coordinate + 2) - edge(coordinate);
    const float bin = (is_centred ? extent : std::max(extent, 1.0F)) / static_cast<float>(bins);
    const float samples =
        a_.sampling_ratio > 0 ? static_cast<float>(a_.sampling_ratio) : std::ceil(bin);
    if (!(samples <= kMostSamples)) fail("a bin of a box cannot have {} samples a side", samples);
    return {edge(coordinate), bin, static_cast<int64_t>(std::max(samples, 0.0F)), size};
  }

  attr::RoiAlign a_;
  Ints sizes_;
  int64_t count_;
  Reader<double> boxes_;
  Reader<int64_t> images_;
};

// ONNX's maximum is of the weighted corners, not of the interpolated samples.
Kernel roi_align(KernelContext& context) {
  if (!is_all_numeric(context.node())) return {};
  const RoiBins bins(context, 0);
  return [bins, x = Reader<double>(context, 0), y = Writer(context),
          scratch = context.scratch<double>(bins.channels())] {
    double* totals = scratch.get();
    const bool averages = bins.averages();
    bool is_begun = false;
    bins.walk(
        [&](int64_t, int64_t pixel, double weight) {
          for (int64_t c = 0; c < bins.channels(); ++c) {
            const double term = weight * x[pixel + c * bins.pixels()];
            totals[c] = !is_begun ? term : averages ? totals[c] + term : greatest(totals[c], term);
          }
          is_begun = true;
        },
        [&](int64_t bin) {
          for (int64_t c = 0; c < bins.channels(); ++c)
            y.set(bin + c * bins.bins(), is_begun ? totals[c] : 0);
          is_begun = false;
        });
  };
}

Kernel roi_align_grad(KernelContext& context) {
  const Node& node = context.node();
  if (!is_all_numeric(node) || !node.output(0)) return {};
  const size_t first = GradLayout::of(node).x();
  const RoiBins bins(context, first);
  if (!bins.averages()) return {};
  const int64_t size = element_count(context.output_sizes());
  return [bins, size, dy = Reader<double>(context, 0), dx = Writer(context),
          dboxes = Writer(context, 1), corners = element_count(context.input_sizes(first + 1)),
          scratch = context.scratch<double>(size)] {
    double* sums = scratch.get();
    std::fill_n(sums, size, 0);
    bins.walk(
        [&](int64_t bin, int64_t pixel, double weight) {
          for (int64_t c = 0; c < bins.channels(); ++c)
            sums[pixel + c * bins.pixels()] += weight * dy[bin + c * bins.bins()];
        },
        [](int64_t) {});
    for (int64_t i = 0; i < size; ++i) dx.set(i, sums[i]);
    for (int64_t i = 0; i < corners; ++i) dboxes.set(i, 0.0);
  };
}

}  // namespace

void add_detection_kernels(KernelTable& table) {
  table.add("SurvivingBoxes", surviving_boxes);
  table.add("RoiAlign", roi_align);
  table.add("RoiAlignGrad", roi_align_grad);
}

}  // namespace solder::reference
