#include "direct_convolution.h"

#include "solder/ir/op_attributes.h"

namespace solder::cpu {
namespace {

// Together they leave a third of a 1 MiB cache for the next block of weights.
constexpr int64_t kBandFloats = 48 << 10;
constexpr int64_t kBlockFloats = 80 << 10;
constexpr int64_t kFewestPlaces = 96;  // That a block of weights should serve.

int64_t parts_in(int64_t count, int64_t size) { return (count + size - 1) / size; }
int64_t span_of(const WindowAxis& axis, int64_t outputs) {
  return (outputs - 1) * axis.stride + axis.kernel;
}

}  // namespace

DirectConvolution::Finish activation_of(const Machine& machine, const Node& node, Out y) {
  if (!node.is("FusedConvolution")) return {};
  const Epilogue epilogue{.activation = activation_in(node.attributes())};
  std::vector<WithScalar> bounds;
  const auto [least, most] = node.attributes().as<attr::Bounds>();
  if (least) bounds.push_back({Binary::max, *least});
  if (most) bounds.push_back({Binary::min, *most});
  if (epilogue.is_empty() && bounds.empty()) return {};
  return [=, &vector = *machine.vector](int64_t first, int64_t count, int64_t /*part*/) {
    float* const part = y.get() + first;
    if (!epilogue.is_empty()) vector.finish(epilogue, {first, 0, count}, part, part);
    if (!bounds.empty()) vector.with_scalars(bounds, part, count, part);
  };
}

bool DirectConvolution::takes(const Node& node) {
  if (!node.is("Conv") && !node.is("FusedConvolution")) return false;
  const std::optional<Convolution> c = Convolution::of(node);
  // The padding is copied, so there must be little of it.
  const auto is_plain = [](const WindowAxis& a) {
    return a.dilation == 1 && std::max(a.before, a.after) < a.kernel;
  };
  // A band lies within one image, so each of several small ones would read all the weights.
  const bool reads_weights_often = c && c->batch > 1 &&
                                   element_count(c->each(&WindowAxis::output)) < kFewestPlaces &&
                                   element_count(c->weights()) > 2 * kBlockFloats;
  return c && !c->is_empty() && !reads_weights_often && c->axes.size() <= 2 &&
         std::ranges::all_of(c->axes, is_plain) && node.input(1)->constant() &&
         node.input(1)->dtype() == DType::float32 &&
         (c->groups == 1 || (c->groups == c->channels && c->groups == c->filters)) &&
         (!node.input(3) ||
          (provably_same(node.input(3)->type(), node.output()->type()) &&
           element_count(node.output()->type().sizes()) == element_count(c->narrow())));
}

DirectConvolution::DirectConvolution(const Machine& machine, KernelContext& context,
                                     const Node& node, Operands operands, Finish then)
    : machine_(machine),
      operands_(operands),
      shape_(Convolution::of(node).value_or(Convolution())),
      down_(shape_.axes[0]),
      across_(shape_.axes.size() > 1 ? shape_.axes[1] : WindowAxis()),
      is_depthwise_(shape_.groups > 1),
      has_padding_(std::ranges::any_of(
          shape_.axes,
          [](const WindowAxis& a) { return a.before > 0 || span_of(a, a.output) > a.input; })),
      pitch_((has_padding_ ? span_of(across_, across_.output) : across_.input) * shape_.channels),
      depth_(is_depthwise_ ? 0 : across_.kernel * shape_.channels) {
  for (int64_t row = 0; row < down_.kernel; ++row) {
    for (int64_t tap = 0; tap < (is_depthwise_ ? across_.kernel : 1); ++tap)
      runs_.push_back(row * pitch_ + tap * shape_.channels);
  }
  // A little work is not worth waking other threads.
  constexpr double kFlopsForEach = 1 << 19;
  machine_.threads =
      static_cast<int>(std::clamp<double>(shape_.flops() / kFlopsForEach, 1, machine.threads));
  choose_blocking();
  take_activation(node);
  if (then) finishes_.push_back(std::move(then));
  const Tensor& weight = *node.input(1)->constant();
  const std::string form = str("convolution {} in {} for {}", list_text(weight.sizes()),
                               shape_.groups, machine.vector->name);
  weights_ = machine.prepared(weight, form, [&] { return packed(weight); });
  if (has_padding_) {
    room_ = parts_in(span_of(down_, band_rows_) * pitch_, 16) * 16;
    rooms_ = context.scratch<float>(machine_.threads * room_);
  }
  context.add_flops(shape_.flops());
}

void DirectConvolution::choose_blocking() {
  constexpr int64_t kTasksForEach = 4;
  const int64_t panel = machine_.vector->panel_width;
  const int64_t runs = std::ssize(runs_);
  block_runs_ =
      is_depthwise_ ? runs : parts_in(runs, parts_in(runs * depth_ * panel, kBlockFloats));
  block_filters_ =
      is_depthwise_ ? shape_.filters
                    : std::max<int64_t>(kBlockFloats / (block_runs_ * depth_ * panel), 1) * panel;
  // Each thread reads all of one operand, which should be the smaller.
  const bool shares_image =
      !is_depthwise_ && element_count(shape_.weights()) > element_count(shape_.wide());
  const int64_t tasks = machine_.threads > 1 ? kTasksForEach * machine_.threads : 1;
  const int64_t fewest = is_depthwise_ ? 1 : parts_in(kFewestPlaces, across_.output);
  const int64_t most = std::max(fewest, kBandFloats / (down_.stride * pitch_));
  bands_ = parts_in(down_.output, most);
  if (shares_image) {
    slices_ = std::min(parts_in(tasks, shape_.batch), parts_in(shape_.filters, panel));
  } else {
    const int64_t wanted = std::min(parts_in(tasks, shape_.batch), down_.output / fewest);
    const int64_t multiple = parts_in(machine_.threads, shape_.batch);
    bands_ = std::min(parts_in(std::max(bands_, wanted), multiple) * multiple, down_.output);
  }
  band_rows_ = parts_in(down_.output, bands_);
}

Memory DirectConvolution::packed(const Tensor& weight) const {
  const int64_t taps = down_.kernel * across_.kernel;
  const int64_t panel = machine_.vector->panel_width;
  const int64_t depth = weight.size() / shape_.filters;
  const auto* w = static_cast<const float*>(weight.data());
  Memory memory = allocate_on_host(parts_in(shape_.filters, panel) * panel * depth * sizeof(float));
  auto* const to = static_cast<float*>(memory.get());
  if (is_depthwise_) {
    machine_.vector->transpose(w, taps, shape_.filters, taps, to, shape_.filters);
    return memory;
  }
  std::vector<float> by_tap(weight.size());
  for (int64_t first = 0; first < weight.size(); first += depth)
    machine_.vector->transpose(w + first, taps, shape_.channels, taps, &by_tap[first],
                               shape_.channels);
  machine_.vector->pack_panels(by_tap.data(), depth, true, depth, shape_.filters, to);
  return memory;
}

void DirectConvolution::take_activation(const Node& node) {
  if (!node.is("FusedConvolution")) return;
  const Activation::Kind kind = activation_in(node.attributes()).kind;
  const auto [least, most] = node.attributes().as<attr::Bounds>();
  if (kind != Activation::none && kind != Activation::relu)
    return finishes_.push_back(activation_of(machine_, node, operands_.y));
  least_ = std::max(least.value_or(least_), kind == Activation::relu ? 0 : least_);
  most_ = most.value_or(most_);
}

const float* DirectConvolution::padded_input(const Band& band, float* room) const {
  const int64_t length = across_.input * shape_.channels;
  const float* const image = operands_.x.get() + band.image * down_.input * length;
  const int64_t top = band.top * down_.stride - down_.before;
  if (!has_padding_) return image + top * length;
  const int64_t margin = across_.before * shape_.channels;
  for (int64_t row = top; row < top + span_of(down_, band.rows); ++row) {
    float* const first = room + (row - top) * pitch_;
    float* end = first;
    if (row >= 0 && row < down_.input)
      end = std::copy_n(image + row * length, std::min(length, pitch_ - margin),
                        std::fill_n(first, margin, 0.0F));
    std::fill(end, first + pitch_, 0.0F);
  }
  return room;
}

void DirectConvolution::sweep(const Band& band, const float* x, int64_t first_filter,
                              int64_t last_filter) const {
  constexpr int64_t kCacheLine = 64;
  const int64_t panel = machine_.vector->panel_width;
  const int64_t runs = std::ssize(runs_);
  const int64_t places = band.rows * across_.output;
  const int64_t first_place = (band.image * down_.output + band.top) * across_.output;
  const int64_t step =
      std::min(kCacheLine, parts_in(panel * int64_t{sizeof(float)}, parts_in(places, kStripRows)));
  for (int64_t filter = first_filter; filter < last_filter; filter += block_filters_) {
    for (int64_t run = 0; run < runs; run += block_runs_) {
      const bool ends = run + block_runs_ >= runs;
      Patch patch{
          .runs = std::span(runs_).subspan(run, std::min(block_runs_, runs - run)),
          .depth = depth_,
          .w = static_cast<const float*>(weights_.get()) + (filter * runs + run * panel) * depth_,
          .panel_stride = runs * depth_ * panel,
          .columns = std::min(block_filters_, last_filter - filter),
          .y_stride = shape_.filters,
          .accumulates = run > 0,
          .bias = operands_.bias && run == 0 ? operands_.bias.get() + filter : nullptr,
          .least = ends ? least_ : -HUGE_VALF,
          .most = ends ? most_ : HUGE_VALF};
      // The blocks lie end to end, and each strip fetches its share of the next.
      const int64_t steps = parts_in(patch.columns, panel) * std::ssize(patch.runs) * depth_;
      patch.next_w = reinterpret_cast<const char*>(patch.w);
      if (!ends || filter + patch.columns < shape_.filters) {
        patch.next_w = reinterpret_cast<const char*>(patch.w + steps * panel);
        patch.next_w_step = step;
      }
      // With no copy to bring it in, the first block's strips each fetch the next one's windows.
      if (!has_padding_ && !is_depthwise_ && filter == first_filter)
        patch.next_x_step = std::min(
            kCacheLine,
            parts_in(kStripRows * across_.stride * shape_.channels * int64_t{sizeof(float)},
                     steps));
      int64_t row = 0;
      int64_t column = 0;
      for (int64_t place = 0; place < places; place += kStripRows) {
        patch.rows = std::min(kStripRows, places - place);
        for (int64_t i = 0; i < patch.rows; ++i) {
          patch.x[i] = x + row * down_.stride * pitch_ + column * across_.stride * shape_.channels;
          if (++column == across_.output) std::tie(row, column) = std::pair(row + 1, 0);
        }
        std::fill(patch.x + patch.rows, patch.x + kStripRows, patch.x[0]);
        patch.next_x = reinterpret_cast<const char*>(patch.x[patch.rows - 1] + shape_.channels);
        const int64_t offset = (first_place + place) * shape_.filters + filter;
        patch.y = operands_.y.get() + offset;
        patch.residual = ends && operands_.residual ? operands_.residual.get() + offset : nullptr;
        machine_.vector->convolve(patch);
        patch.next_w += steps * patch.next_w_step;
      }
    }
  }
}

void DirectConvolution::operator()() const {
  const int64_t panel = machine_.vector->panel_width;
  const int64_t panels = parts_in(shape_.filters, panel);
  const int64_t row_length = across_.output * shape_.filters;
  const auto finish = [&](int64_t first, int64_t count, int64_t part) {
    for (const Finish& step : finishes_) step(first, count, part);
  };
  machine_.for_tasks_in_order(shape_.batch * bands_ * slices_, [&](int64_t task, int thread) {
    const int64_t slice = task % slices_;
    const int64_t top = task / slices_ % bands_ * down_.output / bands_;
    const int64_t bottom = (task / slices_ % bands_ + 1) * down_.output / bands_;
    const Band band{task / slices_ / bands_, top, bottom - top};
    sweep(band, padded_input(band, rooms_.get() + thread * room_), slice * panels / slices_ * panel,
          std::min((slice + 1) * panels / slices_ * panel, shape_.filters));
    if (slices_ == 1)
      finish((band.image * down_.output + top) * row_length, band.rows * row_length, thread);
  });
  if (slices_ == 1 || finishes_.empty()) return;
  machine_.for_ranges(
      shape_.batch * down_.output * row_length, 1,
      [&](int64_t begin, int64_t end, int64_t part) { finish(begin, end - begin, part); });
}

}  // namespace solder::cpu
