// Convolutions and pooling. oneDNN takes those that have no kernel of ours.
#include "direct_convolution.h"
#include "onednn.h"
#include "solder/ir/op_attributes.h"
#include "solder/ir/op_geometry.h"

namespace solder::cpu {
namespace {

using namespace onednn;
constexpr auto kInference = dnnl::prop_kind::forward_inference;

struct Slide {
  Ints kernel, strides, gaps, before, after;

  explicit Slide(const Node& node) {
    for (const WindowAxis& axis : window_of(node)) {
      kernel.push_back(axis.kernel);
      strides.push_back(axis.stride);
      gaps.push_back(axis.dilation - 1);
      before.push_back(axis.before);
      const int64_t overhang =
          node.is("ConvTranspose")
              ? (axis.input - 1) * axis.stride + axis.reach() - axis.before - axis.output
              : std::max(
                    {int64_t{0}, axis.after,
                     (axis.output - 1) * axis.stride + axis.reach() - axis.before - axis.input});
      after.push_back(overhang);
    }
  }
};

/// A fused activation and Clip, in place. oneDNN's own turn NaN into a bound, and its GELU on
/// AVX-512 turns infinity into NaN.
Kernel activate_output(const Machine& machine, KernelContext& context) {
  const DirectConvolution::Finish finish =
      activation_of(machine, context.node(), context.output<float>());
  if (!finish) return [] {};
  return [=, count = element_count(context.output_sizes())] {
    machine.for_ranges(count, 1, [&](int64_t begin, int64_t end, int64_t part) {
      finish(begin, end - begin, part);
    });
  };
}

Layout weight_of(const Node& node) {
  return stored_weight(node.input(1)->type().sizes(),
                       node.attributes().as<attr::Convolution>().group, node.is("ConvTranspose"));
}

/// Empty if oneDNN has no kernel for the node on such images.
dnnl::primitive_desc choose(const Node& node, const Layout& x, const Layout& y) {
  using enum dnnl::algorithm;
  const Slide s(node);
  dnnl::primitive_attr attributes = own_scratch();
  if (node.is("AveragePool")) {
    const bool counts_pads = node.attributes().as<attr::AveragePool>().count_include_pad;
    if ((counts_pads && node.attributes().as<attr::Pooling>().ceil_mode) ||
        std::ranges::min(s.before) < 0)
      return {};
    const auto kind = counts_pads ? pooling_avg_include_padding : pooling_avg_exclude_padding;
    return dnnl::pooling_forward::primitive_desc(engine(), kInference, kind, x, y, s.strides,
                                                 s.kernel, s.gaps, s.before, s.after, attributes,
                                                 true);
  }
  dnnl::post_ops residual;
  if (node.input(3)) residual.append_binary(binary_add, y);
  attributes.set_post_ops(residual);
  const Layout w(weight_of(node).get_dims(), kFloat, Tag::any);
  const Layout b = node.input(2) ? Layout(node.input(2)->type().sizes(), kFloat, Tag::a) : Layout();
  if (node.is("ConvTranspose")) {
    return dnnl::deconvolution_forward::primitive_desc(engine(), kInference, deconvolution_direct,
                                                       x, w, b, y, s.strides, s.gaps, s.before,
                                                       s.after, attributes, true);
  }
  return dnnl::convolution_forward::primitive_desc(engine(), kInference, convolution_direct, x, w,
                                                   b, y, s.strides, s.gaps, s.before, s.after,
                                                   attributes, true);
}

bool fits_onednn(const Node& node) {
  const auto is_image = [](const Value* x) {
    return x && x->type().rank() <= 5 && element_count(x->type().sizes()) > 0;
  };
  return is_image(node.input(0)) && is_image(node.output()) &&
         (!node.input(3) || (provably_same(node.input(3)->type(), node.output()->type()) &&
                             node.input(3)->type().dim(0) == node.input(0)->type().dim(0)));
}

Kernel slide(const Machine& machine, KernelContext& context) {
  const Node& node = context.node();
  if (slides_over_planes(node)) return slide_over_planes(machine, context);
  if (!node.attributes().has(kChannelsLast)) return {};
  if (node.is("MaxPool")) return filter_kernel(machine, context);
  if (DirectConvolution::takes(node)) {
    return DirectConvolution(machine, context, node,
                             {context.input<float>(0), context.optional_input<float>(2),
                              context.optional_input<float>(3), context.output<float>()});
  }
  if (!fits_onednn(node)) return {};
  const ThreadCount count(machine.threads);
  const Layout x = image(context.input_sizes(0));
  const Layout y = image(context.output_sizes());
  const dnnl::primitive_desc chosen = choose(node, x, y);
  if (!chosen.get(true)) return {};
  Call call(machine, context, chosen);
  call.bind(DNNL_ARG_SRC, x, context.input(0)).bind(DNNL_ARG_DST, y, context.output());
  if (!node.input(1)) return call;
  const Kernel prepare =
      bind_weight(machine, context, 1, weight_of(node), chosen.weights_desc(), call);
  if (node.input(2)) call.bind(DNNL_ARG_BIAS, chosen.weights_desc(1), context.input(2));
  if (node.input(3))
    call.bind(DNNL_ARG_ATTR_MULTIPLE_POST_OP(0) | DNNL_ARG_SRC_1, y, context.input(3));
  const Ints w = context.input_sizes(1);
  const int64_t places =
      element_count(node.is("ConvTranspose") ? context.input_sizes(0) : context.output_sizes()) /
      w[0];
  context.add_flops(2 * static_cast<double>(places) * static_cast<double>(element_count(w)));
  return in_sequence({prepare, call, activate_output(machine, context)});
}

}  // namespace

void add_window_kernels(const Kernels& kernels) {
  for (const char* op : {"Conv", "ConvTranspose", "FusedConvolution", "MaxPool", "AveragePool"})
    kernels.add(op, slide);
}

}  // namespace solder::cpu
