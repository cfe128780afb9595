#include "solder/kernels/kernel.h"

#include <algorithm>

#include "solder/ir/gradient.h"

namespace solder {

namespace {

bool has_only_floats(const Node& node, bool or_halves) {
  bool any = false;
  for (const Values* operands : {&node.inputs(), &node.outputs()}) {
    for (const Value* value : *operands) {
      if (!value || is_integral(value->dtype())) continue;
      if (value->dtype() != DType::float32 && !(or_halves && is_half(value->dtype()))) return false;
      any = true;
    }
  }
  return any;
}

}  // namespace

Kernel in_sequence(std::vector<Kernel> kernels) {
  return [kernels = std::move(kernels)] {
    for (const Kernel& kernel : kernels) kernel();
  };
}

const Type& KernelContext::input_type(size_t slot) const {
  if (!node_->input(slot)) fail("input {} is missing", slot);
  return node_->input(slot)->type();
}

const Type& KernelContext::output_type(size_t slot) const {
  if (!node_->output(slot)) fail("output {} is missing", slot);
  return node_->output(slot)->type();
}

bool KernelContext::is_float32() const { return has_only_floats(*node_, false); }
bool KernelContext::fits_float32() const { return has_only_floats(*node_, true); }

const Tensor* KernelContext::constant_in(Buffer<const float> input) const {
  for (const Binding& binding : bindings_) {
    if (binding.role == Role::input && Buffer<const float>(&binding.address) == input)
      return node_->input(binding.slot)->constant();
  }
  return nullptr;
}

Buffer<const float> KernelContext::narrowest_input(size_t slot) {
  const Node* cast =
      input_type(slot).dtype == DType::float32 ? node_->input(slot)->producer() : nullptr;
  if (!cast || !cast->is("Cast") || !is_half(cast->input(0)->dtype())) return input<float>(slot);
  return operand<const float>(Role::narrow_input, slot, cast->input(0));
}

void KernelContext::reset() {
  bindings_.clear();
  in_place_.clear();
  flops_ = 0;
}

void* const* KernelContext::bind(Role role, size_t slot, size_t bytes) {
  const auto found = std::ranges::find_if(bindings_, [&](const Binding& binding) {
    return binding.role == role && binding.slot == slot;
  });
  Binding& binding =
      found != bindings_.end() ? *found : bindings_.emplace_back(Binding{role, slot});
  binding.bytes = std::max(binding.bytes, bytes);
  return &binding.address;
}

void* const* KernelContext::bind_operand(Role role, size_t slot, const Value& value) {
  return bind(role, slot, byte_size(value.dtype(), value.type().sizes()));
}

Kernel KernelTable::compile(KernelContext& context) const {
  const auto factory = factories_.find(context.node().op());
  if (factory == factories_.end()) return {};
  Kernel kernel = factory->second(context);
  if (!kernel) context.reset();
  return kernel;
}

DropoutRule dropout_rule(const KernelContext& context, size_t first) {
  const Node& node = context.node();
  const auto number = [&](size_t slot, double absent) {
    const Value* value = node.input(first + slot);
    const std::optional<double> scalar = value ? value->scalar() : absent;
    if (!scalar) fail("the ratio and mode of a Dropout must be scalars");
    return *scalar;
  };
  const double ratio = number(2, 0) != 0 ? number(1, 0.5) : 0;
  if (!(ratio >= 0 && ratio < 1)) fail("dropout ratio {} is not in [0, 1)", ratio);
  if (ratio == 0) return {};
  return DropoutRule::of(ratio, node.attributes().integer("seed"))
      .within(context.shard(), element_count(context.input_sizes(0)));
}

Activation activation_of(const Node& node) {
  if (node.op().starts_with("Relu")) return {Activation::relu};
  if (node.op().starts_with("Swish")) return {Activation::swish, node.attributes().real("alpha")};
  return {node.attributes().text("approximate") == "tanh" ? Activation::gelu_tanh
                                                          : Activation::gelu};
}

// ReLU's result has the sign of its input, and is kept for the next layer's gradient anyway.
Buffer<const float> activation_operand(KernelContext& context) {
  const GradLayout layout = GradLayout::of(context.node());
  return context.input<float>(activation_of(context.node()).kind == Activation::relu ? layout.y()
                                                                                     : layout.x());
}

std::optional<AdamWBuffers> adamw_buffers(KernelContext& context, Buffer<const float> gradient) {
  const Attributes& a = context.attributes();
  AdamWBuffers x{
      .settings = {a.real("beta1"), a.real("beta2"), a.real("epsilon"), a.real("weight_decay")},
      .g = gradient,
      .rate = context.input<float>(4),
      .step = context.input<int64_t>(5),
      .applies = context.optional_input<uint8_t>(6)};
  for (const auto& [k, slot] : {std::pair(0, 0), {1, 2}, {2, 3}}) {
    x.state[k] = context.input<float>(slot);
    x.next[k] = context.output<float>(k);
    context.allow_in_place(k, slot);
    if (!x.next[k]) return std::nullopt;
  }
  return x;
}

}  // namespace solder
