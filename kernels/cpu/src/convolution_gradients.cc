// The gradients of convolutions and of transposed ones, on oneDNN.
#include "onednn.h"
#include "solder/ir/gradient.h"
#include "solder/kernels/convolution.h"

namespace solder::cpu {
namespace {

using namespace onednn;

class ConvolutionGradient {
 public:
  ConvolutionGradient(const Machine& machine, KernelContext& context, const Convolution& shape)
      : machine_(machine),
        context_(context),
        is_transposed_(context.node().is("ConvTransposeGrad")),
        first_(first_input(context.node())),
        wide_(image(context.input_sizes(is_transposed_ ? 0 : first_))),
        narrow_(image(context.input_sizes(is_transposed_ ? first_ : 0))),
        stored_(stored_weight(shape.weights(), shape.groups)),
        any_weight_(stored_.get_dims(), kFloat, Tag::any),
        strides_(shape.each(&WindowAxis::stride)),
        gaps_(shape.each(&WindowAxis::dilation)),
        before_(shape.each(&WindowAxis::before)),
        after_(shape.each(&WindowAxis::after)) {
    for (int64_t& gap : gaps_) --gap;
    forward_ = {engine(),      dnnl::prop_kind::forward_training,
                kDirect,       wide_,
                any_weight_,   narrow_,
                strides_,      gaps_,
                before_,       after_,
                own_scratch(), true};
  }

  /// These are empty if oneDNN has no kernel.
  Kernel of_input() const {
    if (!forward_.get(true)) return {};
    if (is_transposed_) return with_weight(forward_, DNNL_ARG_SRC, wide_, DNNL_ARG_DST, narrow_);
    return with_weight(dnnl::convolution_backward_data::primitive_desc(
                           engine(), kDirect, wide_, any_weight_, narrow_, strides_, gaps_, before_,
                           after_, forward_, own_scratch(), true),
                       DNNL_ARG_DIFF_DST, narrow_, DNNL_ARG_DIFF_SRC, wide_);
  }

  Kernel of_weight() const {
    if (!forward_.get(true)) return {};
    const dnnl::convolution_backward_weights::primitive_desc chosen(
        engine(), kDirect, wide_, any_weight_, narrow_, strides_, gaps_, before_, after_, forward_,
        own_scratch(), true);
    if (!chosen.get(true)) return {};
    const Layout packed = chosen.diff_weights_desc();
    const auto dw = context_.scratch<char>(static_cast<int64_t>(packed.get_size()));
    return in_sequence(
        {Call(machine_, context_, chosen)
             .bind(DNNL_ARG_SRC, wide_, context_.input(is_transposed_ ? 0 : first_))
             .bind(DNNL_ARG_DIFF_DST, narrow_, context_.input(is_transposed_ ? first_ : 0))
             .bind(DNNL_ARG_DIFF_WEIGHTS, packed, dw),
         reorder(machine_, context_, packed, dw, stored_, context_.output<char>(1))});
  }

 private:
  static constexpr auto kDirect = dnnl::algorithm::convolution_direct;

  Kernel with_weight(const dnnl::primitive_desc& chosen, int dy_role, const Layout& dy, int dx_role,
                     const Layout& dx) const {
    if (!chosen.get(true)) return {};
    Call call(machine_, context_, chosen);
    call.bind(dy_role, dy, context_.input(0)).bind(dx_role, dx, context_.output(0));
    const Kernel prepare =
        bind_weight(machine_, context_, first_ + 1, stored_, chosen.weights_desc(0), call);
    return in_sequence({prepare, call});
  }

  const Machine& machine_;
  KernelContext& context_;
  bool is_transposed_;
  size_t first_;
  Layout wide_, narrow_, stored_, any_weight_;
  Ints strides_, gaps_, before_, after_;
  dnnl::convolution_forward::primitive_desc forward_;
};

Kernel convolution_gradient(const Machine& machine, KernelContext& context) {
  const Node& node = context.node();
  const std::optional<Convolution> shape = Convolution::of(node);
  if (!shape || shape->is_empty() || !node.input(0) || node.output(2)) return {};
  const ThreadCount count(machine.threads);
  const ConvolutionGradient gradient(machine, context, *shape);
  std::vector<Kernel> kernels;
  if (node.output(0) && !kernels.emplace_back(gradient.of_input())) return {};
  if (node.output(1) && !kernels.emplace_back(gradient.of_weight())) return {};
  context.add_flops(shape->flops() * static_cast<double>(kernels.size()));
  return in_sequence(std::move(kernels));
}

}  // namespace

void add_convolution_gradients(const Kernels& kernels) {
  for (const char* op : {"ConvGrad", "ConvTransposeGrad"}) kernels.add(op, convolution_gradient);
}

}  // namespace solder::cpu
