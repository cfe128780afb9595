// What a device need not supply, and the unfused ops that are one step of a block.
#include "solder/kernels/block_steps.h"

#include "block_kernels.h"
#include "operands.h"
#include "solder/ir/gradient.h"
#include "solder/ir/op_attributes.h"

namespace solder {
namespace {

Kernel matmul(const BlockSteps& steps, KernelContext& context) {
  Operands x(steps, context);
  const Value& a = *context.node().input(0);
  const Value& b = *context.node().input(1);
  const Product dense = Product::of_matmul(a.type().sizes(), b.type().sizes());
  const int64_t width = bits(a.dtype()) / 8;
  for (const auto& [views_a, views_b] : {std::pair(true, true), {true, false}, {false, true}}) {
    const View left = view_in(views_a ? context.views() : nullptr, a);
    const View right = view_in(views_b ? context.views() : nullptr, b);
    const std::optional<Product> p = Product::of_matmul(Loops{a.type().sizes(), {left.strides}},
                                                        Loops{b.type().sizes(), {right.strides}});
    if (!p || (views_b && b.constant()) ||
        !steps.reads_in_place(*p, dense, a.dtype(), {left.offset * width, right.offset * width}))
      continue;
    return steps.product(context, *p, views_a ? context.view_input<float>(a) : x.input(0),
                         views_b ? context.view_input<float>(b) : x.input(1), {x.output()});
  }
  return x.around({steps.product(context, dense, x.input(0), x.weight(1), {x.output()})});
}

Kernel convert(const BlockSteps& steps, KernelContext& context) {
  if (!is_float(context.input_type(0).dtype) || !is_float(context.output_type().dtype)) return {};
  return steps.convert(context.input<float>(0), context.output<float>(),
                       element_count(context.output_sizes()));
}

std::optional<RowNorm> norm_at(KernelContext& context, Operands& x, size_t first) {
  const std::optional<AxisSplit> split = norm_split(context, first);
  if (!split) return std::nullopt;
  return RowNorm{
      x.input(first + 1),
      {},
      context.attributes().as<attr::Epsilon>().epsilon,
      split->outer,
      split->length,
      context.node().is("LayerNormalization") || context.node().is("LayerNormalizationGrad")};
}

Kernel layer_norm(const BlockSteps& steps, KernelContext& context) {
  Operands x(steps, context);
  std::optional<RowNorm> norm = norm_at(context, x, 0);
  if (!norm || context.node().output(1) || context.node().output(2)) return {};
  norm->shift = x.input(2);
  return x.around({steps.norm(*norm, x.input(0), x.output())});
}

Kernel layer_norm_grad(const BlockSteps& steps, KernelContext& context) {
  Operands x(steps, context);
  const size_t first = GradLayout::of(context.node()).x();
  const std::optional<RowNorm> norm = norm_at(context, x, first);
  if (!norm) return {};
  return x.around(
      {steps.norm_gradient(context, {.norm = *norm,
                                     .x = x.input(first),
                                     .dy = x.input(0),
                                     .dx = x.output_or_scratch(0, norm->rows * norm->columns),
                                     .dscale = x.output(1),
                                     .dshift = x.output(2)})});
}

/// Output 0 = epilogue(input 0).
Kernel flat_pass(const BlockSteps& steps, KernelContext& context, const EpilogueBuffers& epilogue) {
  Operands x(steps, context);
  const int64_t count = element_count(context.input_sizes(0));
  return x.around(
      {steps.pass(context, 1, count, x.input(0), {x.output_or_scratch(0, count), epilogue})});
}

Kernel activation(const BlockSteps& steps, KernelContext& context) {
  return flat_pass(steps, context, {.activation = activation_of(context.node())});
}

Kernel dropout(const BlockSteps& steps, KernelContext& context) {
  return flat_pass(steps, context,
                   {.random = context.random(),
                    .dropout = dropout_rule(context),
                    .mask = context.output<uint8_t>(1)});
}

Kernel dropout_grad(const BlockSteps& steps, KernelContext& context) {
  const GradLayout layout = GradLayout::of(context.node());
  return flat_pass(steps, context,
                   {.saved_mask = context.input<uint8_t>(layout.y(1)),
                    .dropout = dropout_rule(context, layout.x())});
}

}  // namespace

Epilogue addresses_of(const EpilogueBuffers& e) {
  return {e.bias.get(),   e.activation,   e.random.get(), e.saved_mask.get(),
          e.dropout,      e.factor.get(), e.scale,        e.addend.get(),
          e.addend_scale, e.slope.get(),  e.mask.get()};
}

Kernel BlockSteps::weight_and_bias_gradient(KernelContext& context, const Product& p, In a, In b,
                                            Out dw, bool dy_is_a, Out db) const {
  return in_sequence({pass(context, p.k, dy_is_a ? p.m : p.n, dy_is_a ? a : b, {.column_sums = db}),
                      product(context, p, a, b, {dw})});
}

void add_block_kernels(KernelTable& table, const std::shared_ptr<const BlockSteps>& steps) {
  const auto add = [&](const std::string& op, Kernel (*make)(const BlockSteps&, KernelContext&)) {
    table.add(op, [steps, make](KernelContext& context) {
      return context.node().input(0) && context.fits_float32() && steps->takes(context.node())
                 ? make(*steps, context)
                 : Kernel();
    });
  };
  for (const std::string op :
       {"Linear", "Fp8Linear", "FusedLinearActivation", "FusedLinearResidual",
        "FusedLinearResidualNorm", "FusedFeedForward"}) {
    add(op, block_forward);
    add(op + "Grad", block_backward);
  }
  add("MatMul", matmul);
  if (!steps->takes_halves()) add("Cast", convert);
  add("LayerNormalization", layer_norm);
  add("LayerNormalizationGrad", layer_norm_grad);
  add("RMSNormalization", layer_norm);
  add("RMSNormalizationGrad", layer_norm_grad);
  add("Swish", activation);
  add("Relu", activation);
  add("Gelu", activation);
  add("Dropout", dropout);
  add("DropoutGrad", dropout_grad);
}

}  // namespace solder
