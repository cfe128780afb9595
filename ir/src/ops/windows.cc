// Convolutions and pooling.
#include <algorithm>

#include "ops/common.h"
#include "solder/ir/fused_ops.h"

namespace solder {
namespace {

enum class Slide : uint8_t { convolution, transposed, pooling };

/// The input's sizes as [batch, channels, spatial...].
Shape input_shape(const Signature& call) {
  Shape shape = call[0].dims();
  if (call.attributes.has(kChannelsLast))
    std::rotate(shape.begin() + 1, shape.end() - 1, shape.end());
  return shape;
}

int64_t entry(const Attributes& attributes, const char* name, size_t count, size_t i,
              int64_t least) {
  if (!attributes.has(name)) return least;
  const auto& list = attributes.get<Ints>(name);
  if (list.size() != count) fail("it needs {} {}, not {}", count, name, list.size());
  if (list[i] < least || list[i] > INT32_MAX) fail("{} {} are out of range", name, list_text(list));
  return list[i];
}

/// What the attributes say of one axis, whatever the input's size. With no weight, it is a pooling.
WindowAxis declared_axis(const Attributes& a, const Type* weight, size_t rank, size_t i) {
  WindowAxis axis{.kernel = entry(a, "kernel_shape", rank, i, 1),
                  .stride = entry(a, "strides", rank, i, 1),
                  .dilation = entry(a, "dilations", rank, i, 1)};
  if (weight) axis.kernel = weight->dim(static_cast<int64_t>(i) + 2).value();
  if (axis.kernel < 1 || axis.kernel > INT32_MAX) fail("its kernel has size {}", axis.kernel);
  if (a.text("auto_pad") != "NOTSET") return axis;
  axis.before = entry(a, "pads", 2 * rank, i, 0);
  axis.after = entry(a, "pads", 2 * rank, rank + i, 0);
  return axis;
}

bool pads_to_fit(const Attributes& a) { return a.text("auto_pad").starts_with("SAME"); }

WindowAxis sized_axis(const Signature& call, Slide slide, size_t i) {
  const Attributes& a = call.attributes;
  const size_t rank = call[0].rank() - 2;
  WindowAxis w = declared_axis(a, slide == Slide::pooling ? nullptr : &call[1], rank, i);
  w.input = input_shape(call)[i + 2].value();
  const auto share = [&](int64_t total) {
    total = std::max<int64_t>(total, 0);
    w.before = a.text("auto_pad") == "SAME_UPPER" ? total / 2 : total - total / 2;
    w.after = total - w.before;
  };
  if (slide == Slide::transposed) {
    const int64_t whole = element_count(Ints{w.input, w.stride}) - w.stride + w.reach() +
                          entry(a, "output_padding", rank, i, 0);
    w.output = a.has("output_shape")
                   ? entry(a, "output_shape", rank, i, 1)
                   : (pads_to_fit(a) ? w.input * w.stride : whole - w.before - w.after);
    if (a.has("output_shape") || pads_to_fit(a)) share(whole - w.output);
  } else if (pads_to_fit(a)) {
    w.output = (w.input + w.stride - 1) / w.stride;
    share((w.output - 1) * w.stride + w.reach() - w.input);
  } else {
    const int64_t slack = w.input + w.before + w.after - w.reach();
    const bool rounds_up = slide == Slide::pooling && a.flag("ceil_mode");
    const int64_t span = slack + (rounds_up ? w.stride - 1 : 0);
    w.output = span < 0 ? -1 : span / w.stride + 1;
    if (rounds_up && (w.output - 1) * w.stride >= w.input + w.before) --w.output;
  }
  if (w.output < 0) fail("its window of {} does not fit a size of {}", w.reach(), w.input);
  return w;
}

}  // namespace

std::vector<WindowAxis> window_of(const Node& node) {
  const Slide slide = node.op().ends_with("Pool")
                          ? Slide::pooling
                          : (node.is("ConvTranspose") ? Slide::transposed : Slide::convolution);
  std::vector<WindowAxis> window;
  for (int64_t i = 0; i + 2 < node.input(0)->type().rank(); ++i)
    window.push_back(sized_axis(signature_of(node), slide, i));
  return window;
}

namespace ops {
namespace {

Dim output_size(const Signature& call, Slide slide, size_t i) {
  const Dim input = input_shape(call)[i + 2];
  const Type* weight = slide == Slide::pooling ? nullptr : &call[1];
  if (weight && !weight->dims()[i + 2].is_static()) return Dim::unknown();
  if (input.is_static()) {
    // Runtimes disagree on the size where it would take negative padding.
    const WindowAxis w = sized_axis(call, slide, i);
    const bool is_disputed =
        slide == Slide::transposed && pads_to_fit(call.attributes) && w.reach() < w.stride;
    return is_disputed ? Dim::unknown() : w.output;
  }
  const WindowAxis w = declared_axis(call.attributes, weight, call[0].rank() - 2, i);
  const int64_t growth = pads_to_fit(call.attributes) ? 0 : w.before + w.after + 1 - w.reach();
  if (slide == Slide::convolution ||
      (slide == Slide::pooling && !call.attributes.flag("ceil_mode")))
    return w.stride == 1 && growth == 0
               ? input
               : Dim::function(str("slide{:+}/{}", growth, w.stride), input);
  std::vector<std::string> settings;
  for (const auto& [name, value] : call.attributes) settings.push_back(str("{}={}", name, value));
  return Dim::function(str("slide<{},{},{}>", i, w.kernel, join(settings, ",")), input);
}

Type slid_type(const Signature& call, Slide slide) {
  const Type& x = call[0];
  const bool has_weight = slide != Slide::pooling;
  if (!x.shape || (has_weight && !call[1].shape)) return {x.dtype};
  if (x.rank() < 3 || (has_weight && call[1].rank() != x.rank()))
    fail("it cannot slide over {}", x);
  Shape shape = {x.dim(0), input_shape(call)[1]};
  if (has_weight) {
    const Type& w = call[1];
    const int64_t groups = call.attributes.integer("group");
    const bool is_transposed = slide == Slide::transposed;
    if (groups < 1 || contradict(w.dim(0) / groups * groups, w.dim(0)) ||
        contradict(shape[1], is_transposed ? w.dim(0) : w.dim(1) * groups)) {
      fail("its weight {} does not fit {} in {} groups", w, x, groups);
    }
    shape[1] = is_transposed ? w.dim(1) * groups : w.dim(0);
    require_type(call, 2, {common_dtype(call), Shape{shape[1]}});
  }
  for (int64_t i = 0; i + 2 < x.rank(); ++i) shape.push_back(output_size(call, slide, i));
  if (call.attributes.has(kChannelsLast))
    std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
  return {x.dtype, shape};
}

/// Swaps the first two axes.
Expr swapped(Expr x) {
  Ints order = axis_range(0, x.rank());
  std::swap(order[0], order[1]);
  return transpose(x, order);
}

/// How a gradient's forward op slid.
struct Sliding {
  Ints kernel, strides, dilations, before, after;

  Sliding(const GradCall& c, Slide slide) {
    const Values operands = values_of(c.x);
    const int64_t axes = c.x[0].rank() - 2;
    const bool needs_sizes = pads_to_fit(c.attributes) || c.attributes.has("output_shape");
    for (int64_t i = 0; i < axes; ++i) {
      if (needs_sizes && !c.x[0].type().dim(i + 2).is_static())
        fail("its auto_pad or output_shape needs fixed spatial sizes, and its input is {}",
             c.x[0].type());
      const WindowAxis axis =
          needs_sizes ? sized_axis({operands, c.attributes}, slide, i)
                      : declared_axis(c.attributes,
                                      slide == Slide::pooling ? nullptr : &c.x[1].type(), axes, i);
      kernel.push_back(axis.kernel);
      strides.push_back(axis.stride);
      dilations.push_back(axis.dilation);
      before.push_back(axis.before);
      after.push_back(axis.after);
    }
  }

  /// What the last stride may leave unread of each axis.
  Ints slack() const {
    Ints extra = strides;
    for (int64_t& size : extra) --size;
    return extra;
  }
  /// They leave room for every window, and perhaps for one more.
  Ints ample_pads() const {
    Ints pads = before;
    for (size_t i = 0; i < after.size(); ++i) pads.push_back(after[i] + strides[i] - 1);
    return pads;
  }
};

/// From `first` on, as much of each spatial axis as `model` has.
Expr cropped(Expr x, const Ints& first, Expr model) {
  return emit("Slice", {x, x.ints(first), x.ints(first) + sizes_of(model, 2, model.rank()),
                        x.ints(axis_range(2, x.rank()))});
}

// These three are convolutions that come out too large, and are cut to size.

/// conv(wide, w), which is like `narrow`.
Expr collect(const Sliding& s, Expr wide, Expr w, Expr narrow, int64_t groups) {
  const Attributes window = {{"group", groups},
                             {"strides", s.strides},
                             {"dilations", s.dilations},
                             {"pads", s.ample_pads()}};
  return cropped(emit("Conv", {wide, w}, window), Ints(s.strides.size()), narrow);
}

/// The transpose of that, which is like `wide`.
Expr spread(const Sliding& s, Expr narrow, Expr w, Expr wide, int64_t groups) {
  const Attributes window = {{"group", groups},
                             {"strides", s.strides},
                             {"dilations", s.dilations},
                             {"output_padding", s.slack()}};
  return cropped(emit("ConvTranspose", {narrow, w}, window), s.before, wide);
}

/// What is like `w`, from the two images that it joins.
Expr correlate(const Sliding& s, Expr wide, Expr narrow, Expr w, int64_t groups) {
  const int64_t rank = wide.rank();
  // [N, G·C, ...] becomes [C, G·N, ...], so that the batch is what is summed over.
  Ints order = axis_range(0, rank + 1);
  std::swap(order[0], order[2]);
  const Expr sizes = sizes_of(wide, 2, rank);
  const Expr grouped = emit("Reshape", {wide, concat({w.ints({0, groups, -1}), sizes})});
  const Expr by_channel =
      emit("Reshape", {transpose(grouped, order), concat({w.ints({0, -1}), sizes})});
  Ints pads = s.before;
  pads.insert(pads.end(), s.after.begin(), s.after.end());
  const Attributes window = {
      {"group", groups}, {"strides", s.dilations}, {"dilations", s.strides}, {"pads", pads}};
  return swapped(cropped(emit("Conv", {by_channel, swapped(narrow)}, window), Ints(rank - 2), w));
}

Expr channel_sums(Expr x) {
  Ints summed = axis_range(2, x.rank());
  summed.push_back(0);
  return reduce("ReduceSum", x, summed, false);
}

Exprs convolution_gradient(const GradCall& c) {
  const auto [x, w, dy] = std::tuple(c.x[0], c.x[1], c.dy[0]);
  const Sliding s(c, Slide::convolution);
  const int64_t groups = c.attributes.integer("group");
  return {spread(s, dy, w, x, groups), correlate(s, x, dy, w, groups), channel_sums(dy)};
}

Exprs transposed_convolution_gradient(const GradCall& c) {
  const auto [x, w, dy] = std::tuple(c.x[0], c.x[1], c.dy[0]);
  const Sliding s(c, Slide::transposed);
  const int64_t groups = c.attributes.integer("group");
  return {collect(s, dy, w, x, groups), correlate(s, dy, x, w, groups), channel_sums(dy)};
}

// Of equal elements the first takes all, as in PyTorch.
Exprs max_pool_gradient(const GradCall& c) {
  Attributes window = c.attributes;
  window.set("storage_order", 0);
  const Expr places = emit("MaxPool", {c.x[0]}, window, {true, true})[1];
  const Expr dx = emit("ScatterElements", {flat(full_like(c.x[0], 0)), flat(places), flat(c.dy[0])},
                       {{"reduction", "add"}});
  return {reshape_like(dx, c.x[0])};
}

Exprs average_pool_gradient(const GradCall& c) {
  const auto [x, dy] = std::pair(c.x[0], c.dy[0]);
  const Sliding s(c, Slide::pooling);
  const auto planes = [&](Expr like, int64_t count) {
    return concat({x.ints({count, 1}), sizes_of(like, 2, x.rank())});
  };
  const auto ones = [&](Expr sizes) { return emit("Expand", {x.scalar(1), sizes}); };
  const Expr taps = ones(concat({x.ints({1, 1}), x.ints(s.kernel)}));
  const Expr plane = ones(planes(x, 1));
  // What each window's sum was multiplied by. One that lies wholly in the padding has no gradient.
  const Expr inside = emit("Max", {collect(s, plane, taps, dy, 1), x.scalar(1)});
  const Expr share = emit("AveragePool", {plane}, c.attributes) / inside;
  return {reshape_like(spread(s, emit("Reshape", {dy * share, planes(dy, -1)}), taps, x, 1), x)};
}

Types infer_fused_convolution(const Signature& call) {
  activation_in(call.attributes);
  Type y = slid_type(call, Slide::convolution);
  if (call.value(3))
    y.shape = y.shape && call[3].shape ? std::optional(broadcast(y.dims(), call[3].dims()))
                                       : std::nullopt;
  return {y};
}

Exprs decompose_fused_convolution(const Call& c) {
  Attributes window = c.attributes;
  for (const char* name : {"activation", "alpha", "min", "max"}) window.erase(name);
  Expr y = emit("Conv", {c.x[0], c.x[1], c.x[2]}, window);
  if (c.x[3]) y = y + c.x[3];
  y = activated(y, activation_in(c.attributes));
  const auto bound = [&](const char* name) {
    return c.attributes.has(name) ? y.scalar(c.attributes.real(name)) : Expr();
  };
  return {c.attributes.has("min") || c.attributes.has("max")
              ? emit("Clip", {y, bound("min"), bound("max")})
              : y};
}

}  // namespace

void register_windows(Registry& registry) {
  const auto sliding = [](Slide slide) {
    return [slide](const Signature& call) { return Types{slid_type(call, slide)}; };
  };
  const Attributes ungrouped = {{"auto_pad", "NOTSET"}, {"group", 1}};
  register_op(registry, {.name = "Conv",
                         .inputs = {"x", "w", "b?"},
                         .defaults = ungrouped,
                         .infer = sliding(Slide::convolution),
                         .gradient = convolution_gradient});
  register_op(registry, {.name = "ConvTranspose",
                         .inputs = {"x", "w", "b?"},
                         .defaults = ungrouped,
                         .infer = sliding(Slide::transposed),
                         .gradient = transposed_convolution_gradient});
  // y = clip(activation(conv(x, w) + b + residual), min, max)
  register_op(
      registry,
      {.name = "FusedConvolution",
       .since = OpDef::kNotStandard,
       .inputs = {"x", "w", "b?", "residual?"},
       .defaults = {{"auto_pad", "NOTSET"}, {"group", 1}, {"activation", "none"}, {"alpha", 1.0}},
       .infer = infer_fused_convolution,
       .decompose = decompose_fused_convolution});

  register_op(registry,
              {.name = "MaxPool",
               .outputs = {"y", "indices?"},
               .defaults = {{"auto_pad", "NOTSET"}, {"ceil_mode", 0}, {"storage_order", 0}},
               .infer =
                   [](const Signature& call) {
                     const Type y = slid_type(call, Slide::pooling);
                     return Types{y, {DType::int64, y.shape}};
                   },
               .gradient = max_pool_gradient});
  register_op(registry,
              {.name = "AveragePool",
               .defaults = {{"auto_pad", "NOTSET"}, {"ceil_mode", 0}, {"count_include_pad", 0}},
               .infer = sliding(Slide::pooling),
               .gradient = average_pool_gradient});
  register_op(registry, {.name = "LpPool",
                         .defaults = {{"auto_pad", "NOTSET"}, {"ceil_mode", 0}, {"p", 2}},
                         .infer = sliding(Slide::pooling)});
  for (const auto& [name, reduction] :
       {std::pair("GlobalAveragePool", "ReduceMean"), {"GlobalMaxPool", "ReduceMax"}}) {
    register_composite(
        registry, {.name = name, .decompose = [reduction](const Call& c) {
                     return Exprs{reduce(reduction, c.x[0], axis_range(2, c.x[0].rank()), true)};
                   }});
  }
}

}  // namespace ops
}  // namespace solder
