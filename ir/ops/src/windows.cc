// Convolutions and pooling.
#include "windows.h"

#include <algorithm>

#include "solder/ir/channels.h"
#include "solder/ir/fused_ops.h"

namespace solder {
namespace ops {
namespace {

/// The input's sizes as [batch, channels, spatial...].
Shape input_shape(const Signature& call) {
  Shape shape = call[0].dims();
  if (call.attributes.has(kChannelsLast))
    std::rotate(shape.begin() + 1, shape.end() - 1, shape.end());
  return shape;
}

/// The weight's type, with its axes as in a file.
Type weight_type(const Signature& call) {
  Type w = call[1];
  if (w.shape && call.attributes.has(kWeightsLast))
    std::rotate(w.shape->begin() + 1, w.shape->end() - 1, w.shape->end());
  return w;
}

int64_t entry(const Attributes& attributes, const char* name, size_t count, size_t i,
              int64_t least) {
  if (!attributes.has(name)) return least;
  const auto& list = attributes.get<Ints>(name);
  if (list.size() != count) fail("it needs {} {}, not {}", count, name, list.size());
  if (list[i] < least || list[i] > INT32_MAX) fail("{} {} are out of range", name, list_text(list));
  return list[i];
}

}  // namespace

WindowAxis declared_axis(const Attributes& a, const Type* weight, size_t rank, size_t i) {
  WindowAxis axis{.kernel = entry(a, "kernel_shape", rank, i, 1),
                  .stride = entry(a, "strides", rank, i, 1),
                  .dilation = entry(a, "dilations", rank, i, 1)};
  if (weight) axis.kernel = weight->dim(static_cast<int64_t>(i) + 2).value();
  if (axis.kernel < 1 || axis.kernel > INT32_MAX) fail("its kernel has size {}", axis.kernel);
  if (a.as<attr::Sliding>().auto_pad != "NOTSET") return axis;
  axis.before = entry(a, "pads", 2 * rank, i, 0);
  axis.after = entry(a, "pads", 2 * rank, rank + i, 0);
  return axis;
}

bool pads_to_fit(const Attributes& a) { return a.as<attr::Sliding>().auto_pad.starts_with("SAME"); }

WindowAxis sized_axis(const Signature& call, Slide slide, size_t i) {
  const Attributes& a = call.attributes;
  const size_t rank = call[0].rank() - 2;
  const Type weight = slide == Slide::pooling ? Type() : weight_type(call);
  WindowAxis w = declared_axis(a, slide == Slide::pooling ? nullptr : &weight, rank, i);
  w.input = input_shape(call)[i + 2].value();
  const auto share = [&](int64_t total) {
    if (slide != Slide::pooling) total = std::max<int64_t>(total, 0);
    w.before = (a.as<attr::Sliding>().auto_pad == "SAME_UPPER" ? total : total + 1) / 2;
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
    const bool rounds_up = slide == Slide::pooling && a.as<attr::Pooling>().ceil_mode;
    const int64_t span = slack + (rounds_up ? w.stride - 1 : 0);
    w.output = span < 0 ? -1 : span / w.stride + 1;
    if (rounds_up && (w.output - 1) * w.stride >= w.input + w.before) --w.output;
  }
  if (w.output < 0) fail("its window of {} does not fit a size of {}", w.reach(), w.input);
  return w;
}

namespace {

/// Up to opset 21, ONNX's checker counts a last window that would start beyond the input.
bool checker_miscounts(const Attributes& pooling, const WindowAxis& w) {
  const int64_t slack = w.input + std::max<int64_t>(w.before + w.after, 0) - w.reach();
  return pooling.as<attr::Pooling>().ceil_mode && slack > (w.output - 1) * w.stride;
}

Dim output_size(const Signature& call, Slide slide, size_t i) {
  const Dim input = input_shape(call)[i + 2];
  const Type own = slide == Slide::pooling ? Type() : weight_type(call);
  const Type* weight = slide == Slide::pooling ? nullptr : &own;
  if (weight && !weight->dims()[i + 2].is_static()) return Dim::unknown();
  if (input.is_static()) {
    const WindowAxis w = sized_axis(call, slide, i);
    // Runtimes disagree on the size where it would take negative padding.
    if (slide == Slide::transposed && pads_to_fit(call.attributes) && w.reach() < w.stride)
      return Dim::unknown();
    if (slide != Slide::pooling || call.attributes.has(kSettlesSizes) ||
        !checker_miscounts(call.attributes, w))
      return w.output;
  }
  const WindowAxis w = declared_axis(call.attributes, weight, call[0].rank() - 2, i);
  const int64_t growth = pads_to_fit(call.attributes) ? 0 : w.before + w.after + 1 - w.reach();
  if (slide == Slide::convolution ||
      (slide == Slide::pooling && !call.attributes.as<attr::Pooling>().ceil_mode))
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
    const Type w = weight_type(call);
    const int64_t groups = call.attributes.as<attr::Convolution>().group;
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

Types infer_fused_convolution(const Signature& call) {
  activation_in(call.attributes);
  Type y = slid_type(call, Slide::convolution);
  if (call.value(3))
    y.shape = y.shape && call[3].shape ? std::optional(broadcast(y.dims(), call[3].dims()))
                                       : std::nullopt;
  return {y};
}

Attributes without_epilogue(Attributes fused) {
  for (const char* name : {"activation", "alpha", "min", "max"}) fused.erase(name);
  return fused;
}

Expr bounded_activation(Expr y, const Attributes& fused) {
  y = activated(y, activation_in(fused));
  const auto [least, most] = fused.as<attr::Bounds>();
  const auto bound = [&](std::optional<float> at) { return at ? y.scalar(*at) : Expr(); };
  return least || most ? emit("Clip", {y, bound(least), bound(most)}) : y;
}

Exprs decompose_fused_convolution(const Call& c) {
  const Expr y = emit("Conv", {c.x[0], c.x[1], c.x[2]}, without_epilogue(c.attributes));
  return {bounded_activation(c.x[3] ? y + c.x[3] : y, c.attributes)};
}

// The result tells where a ReLU and a Clip let a value pass, so those need no second convolution.
Exprs fused_convolution_gradient(const GradCall& c) {
  const Attributes window = without_epilogue(c.attributes);
  const Call plain{{c.x[0], c.x[1], c.x[2]}, window, {c.wanted[0], c.wanted[1], c.wanted[2]}};
  const Expr product = emit("Conv", plain.x, plain.attributes);
  const Activation::Kind kind = activation_in(c.attributes).kind;
  const bool result_tells = c.y[0] && (kind == Activation::none || kind == Activation::relu);
  const Expr sum = result_tells ? c.y[0] : (c.x[3] ? product + c.x[3] : product);

  Builder& builder = sum.builder();
  const auto first = std::ssize(builder.added());
  GradientTerms terms{{bounded_activation(sum, c.attributes).value(), {c.dy[0]}}};
  backpropagate(builder, std::vector(builder.added().begin() + first, builder.added().end()),
                {sum.value()}, terms);
  const Expr dsum = sum_terms(terms[sum.value()], sum);
  Exprs dx = emit_grad("Conv", {plain, {}, {c.x[3] ? unbroadcast(dsum, product) : dsum}});
  dx.push_back(c.wanted[3] ? unbroadcast(dsum, c.x[3]) : Expr());
  return dx;
}

}  // namespace

void register_windows(Registry& registry) {
  const auto sliding = [](Slide slide) {
    return [slide](const Signature& call) { return Types{slid_type(call, slide)}; };
  };
  const Attributes ungrouped = Attributes::defaults<attr::Sliding, attr::Convolution>();
  register_op(registry, {.name = "Conv",
                         .inputs = {"x", "w", "b?"},
                         .defaults = ungrouped,
                         .infer = sliding(Slide::convolution),
                         .gradient = convolution_gradient,
                         .kind = OpKind::window,
                         .precision = kProducts});
  register_op(registry, {.name = "ConvTranspose",
                         .inputs = {"x", "w", "b?"},
                         .defaults = ungrouped,
                         .infer = sliding(Slide::transposed),
                         .gradient = transposed_convolution_gradient,
                         .kind = OpKind::window,
                         .precision = kProducts});
  // y = clip(activation(conv(x, w) + b + residual), min, max)
  register_op(
      registry,
      {.name = "FusedConvolution",
       .since = OpDef::kNotStandard,
       .inputs = {"x", "w", "b?", "residual?"},
       .defaults = {{"auto_pad", "NOTSET"}, {"group", 1}, {"activation", "none"}, {"alpha", 1.0}},
       .infer = infer_fused_convolution,
       .decompose = decompose_fused_convolution,
       .gradient = fused_convolution_gradient,
       .kind = OpKind::window,
       .precision = kProducts});

  register_op(registry,
              {.name = "MaxPool",
               .outputs = {"y", "indices?"},
               .defaults = Attributes::defaults<attr::Sliding, attr::Pooling, attr::MaxPool>(),
               .infer =
                   [](const Signature& call) {
                     const Type y = slid_type(call, Slide::pooling);
                     return Types{y, {DType::int64, y.shape}};
                   },
               .gradient = max_pool_gradient,
               .kind = OpKind::window,
               .precision = kFollows});
  register_op(registry,
              {.name = "AveragePool",
               .defaults = Attributes::defaults<attr::Sliding, attr::Pooling, attr::AveragePool>(),
               .infer = sliding(Slide::pooling),
               .gradient = average_pool_gradient,
               .kind = OpKind::window});
  register_op(registry,
              {.name = "LpPool",
               .defaults = Attributes::defaults<attr::Sliding, attr::Pooling, attr::LpPool>(),
               .infer = sliding(Slide::pooling),
               .gradient = lp_pool_gradient});
  register_composite(registry,
                     {.name = "GlobalLpPool",
                      .defaults = Attributes::defaults<attr::LpPool>(),
                      .decompose = [](const Call& c) {
                        const auto p = static_cast<double>(c.attributes.as<attr::LpPool>().p);
                        const Expr x = c.x[0];
                        const Ints axes = axis_range(2, x.rank());
                        const Expr size = emit("Abs", {x});
                        if (p == 1 || p == 2)
                          return Exprs{reduce(p == 1 ? "ReduceL1" : "ReduceL2", size, axes, true)};
                        const Expr sum =
                            reduce("ReduceSum", emit("Pow", {size, x.scalar(p)}), axes, true);
                        return Exprs{emit("Pow", {sum, x.scalar(1 / p)})};
                      }});
  for (const auto& [name, reduction] :
       {std::pair("GlobalAveragePool", "ReduceMean"), {"GlobalMaxPool", "ReduceMax"}}) {
    register_composite(
        registry, {.name = name, .decompose = [reduction](const Call& c) {
                     return Exprs{reduce(reduction, c.x[0], axis_range(2, c.x[0].rank()), true)};
                   }});
  }
}

}  // namespace ops

std::vector<WindowAxis> window_of(const Node& node) {
  Signature call = signature_of(node);
  call.inputs = call.inputs.subspan(first_input(node));
  return window_of(node.def()->going_forward(), call);
}

std::vector<WindowAxis> window_of(const OpDef& def, const Signature& call) {
  using ops::Slide;
  const Slide slide = def.inputs.size() == 1
                          ? Slide::pooling
                          : (def.name == "ConvTranspose" ? Slide::transposed : Slide::convolution);
  std::vector<WindowAxis> window;
  for (int64_t i = 0; i + 2 < call[0].rank(); ++i)
    window.push_back(ops::sized_axis(call, slide, i));
  return window;
}

}  // namespace solder
