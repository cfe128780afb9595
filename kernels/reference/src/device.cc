#include "elements.h"
#include "solder/ir/op.h"
#include "solder/kernels/reference.h"

namespace solder {
namespace {

class ReferenceDevice final : public Device {
 public:
  std::string name() const override { return "reference"; }
  Kernel compile(KernelContext& context) override { return reference_kernels().compile(context); }
};

}  // namespace

const KernelTable& reference_kernels() {
  static const KernelTable kTable = [] {
    KernelTable table;
    reference::add_cast_kernels(table);
    reference::add_detection_kernels(table);
    reference::add_determinant_kernel(table);
    reference::add_elementwise_kernels(table);
    reference::add_movement_kernels(table);
    reference::add_packed_blocks_kernel(table);
    reference::add_random_kernels(table);
    reference::add_ranking_kernels(table);
    reference::add_recurrence_kernel(table);
    reference::add_resize_kernel(table);
    reference::add_spectral_kernels(table);
    reference::add_summing_kernels(table);
    reference::add_window_kernels(table);
    return table;
  }();
  return kTable;
}

std::shared_ptr<Device> make_reference_device() { return std::make_shared<ReferenceDevice>(); }

std::optional<std::vector<Tensor>> evaluate(const Node& node) {
  const auto is_constant = [](const Value* value) { return !value || value->constant(); };
  const auto fits = [](const Value* value) {
    return !value || (value->type().is_static() && bits(value->dtype()) > 0);
  };
  if (!is_pure(node) || !std::ranges::all_of(node.inputs(), is_constant) ||
      !std::ranges::all_of(node.outputs(), fits)) {
    return std::nullopt;
  }
  KernelContext context(node);
  const Kernel kernel = reference_kernels().compile(context);
  if (!kernel) return std::nullopt;

  std::vector<Tensor> outputs;
  for (const Value* output : node.outputs()) {
    outputs.push_back(output ? Tensor(output->dtype(), output->type().sizes()) : Tensor());
  }
  std::vector<Tensor> held;
  for (KernelContext::Binding& binding : context.bindings()) {
    switch (binding.role) {
      case KernelContext::Role::input: held.push_back(*node.input(binding.slot)->constant()); break;
      case KernelContext::Role::output: held.push_back(outputs[binding.slot]); break;
      default: held.emplace_back(DType::uint8, Ints{static_cast<int64_t>(binding.bytes)});
    }
    binding.address = held.back().mutable_data();
  }
  kernel();
  return outputs;
}

}  // namespace solder
