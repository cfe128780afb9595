#include "solder/kernels/kernel.h"

#include <algorithm>

#include "solder/ir/gradient.h"
#include "solder/ir/op_attributes.h"
#include "solder/kernels/layout.h"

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

View view_in(const Views* views, const Value& value) {
  return views && views->contains(&value) ? views->at(&value)
                                          : View{dense_strides(value.type().sizes())};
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
      return binding.value->constant();
  }
  return nullptr;
}

const Value& KernelContext::narrowest(size_t slot) const {
  const Node* cast =
      input_type(slot).dtype == DType::float32 ? node_->input(slot)->producer() : nullptr;
  const bool widens = cast && cast->is("Cast") && is_half(cast->input(0)->dtype());
  return *(widens ? cast->input(0) : node_->input(slot));
}

void KernelContext::reset() {
  bindings_.clear();
  bound_.clear();
  in_place_.clear();
  flops_ = 0;
}

void* const* KernelContext::bind(Role role, size_t slot, size_t bytes, const Value* value) {
  Binding*& binding = bound_[{role, slot, value}];
  if (!binding) binding = &bindings_.emplace_back(Binding{role, slot, value});
  binding->bytes = std::max(binding->bytes, bytes);
  return &binding->address;
}

void* const* KernelContext::bind_operand(Role role, size_t slot, const Value& value) {
  Ints sizes = value.type().sizes();
  const Ints strides = role == Role::view ? view_of(value).strides : Ints();
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    if (strides[axis] == 0) sizes[axis] = std::min<int64_t>(sizes[axis], 1);
  }
  return bind(role, slot, byte_size(value.dtype(), sizes), &value);
}

Kernel KernelTable::compile(KernelContext& context) const {
  const auto factory = factories_.find(context.node().op());
  Kernel kernel = factory == factories_.end() ? Kernel() : factory->second(context);
  if (!kernel) context.reset();
  if (!kernel && maps_ && context.node().def()->scalar) kernel = maps_(context);
  if (!kernel) context.reset();
  return kernel;
}

DropoutRule dropout_rule(const KernelContext& context, size_t first) {
  return dropout_rule({std::span(context.node().inputs()).subspan(first), context.attributes()},
                      context.shard());
}

DropoutRule dropout_rule(const Signature& dropout, Shard shard) {
  const auto number = [&](size_t slot, double absent) {
    const Value* value = dropout.value(slot);
    const std::optional<double> scalar = value ? value->scalar() : absent;
    if (!scalar) fail("the ratio and mode of a Dropout must be scalars");
    return *scalar;
  };
  const double ratio = number(2, 0) != 0 ? number(1, 0.5) : 0;
  if (!(ratio >= 0 && ratio < 1)) fail("dropout ratio {} is not in [0, 1)", ratio);
  if (ratio == 0) return {};
  return DropoutRule::of(ratio, dropout.attributes.as<attr::Dropout>().seed)
      .within(shard, element_count(dropout[0].sizes()));
}

Activation activation_of(const Node& node) {
  const OpDef& def = node.def()->going_forward();
  if (def.name == "Relu") return {Activation::relu};
  if (def.name == "Swish") return {Activation::swish, node.attributes().as<attr::Swish>().alpha};
  return {node.attributes().as<attr::Gelu>().approximate == "tanh" ? Activation::gelu_tanh
                                                                   : Activation::gelu};
}

// ReLU's result has the sign of its input, and is kept for the next layer's gradient anyway.
Buffer<const float> activation_operand(KernelContext& context) {
  const GradLayout layout = GradLayout::of(context.node());
  return context.input<float>(activation_of(context.node()).kind == Activation::relu ? layout.y()
                                                                                     : layout.x());
}

std::optional<AdamWBuffers> adamw_buffers(KernelContext& context, Buffer<const float> gradient) {
  const auto a = context.attributes().as<attr::AdamW>();
  AdamWBuffers x{.settings = {a.beta1, a.beta2, a.epsilon, a.weight_decay},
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
