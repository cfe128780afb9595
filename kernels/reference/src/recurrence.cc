// A Recurrence, with a reference kernel for each node of its body.
#include "solder/kernels/recurrence.h"

#include <cstring>

#include "elements.h"
#include "solder/ir/op.h"
#include "solder/kernels/reference.h"

namespace solder::reference {
namespace {

std::optional<Exprs> to_primitives(Builder& builder, const Node& node) {
  if (node.is("Shape"))
    return Exprs{builder(builder.graph().add_literal(Tensor::ints(node.input(0)->type().sizes())))};
  if (!node.def()->decompose) return std::nullopt;
  return decompose(builder, node);
}

/// Empty if the node has no kernel.
Kernel node_of_trip(const Node& node, Trips& trips, KernelContext& outer) {
  const auto context = std::make_shared<KernelContext>(node);
  const Kernel kernel = reference_kernels().compile(*context);
  if (!kernel) return {};
  outer.add_flops(context->flops() * static_cast<double>(trips.count()));
  std::vector<std::pair<void**, In>> places;
  for (KernelContext::Binding& binding : context->bindings()) {
    if (binding.is_scratch()) {
      places.emplace_back(&binding.address,
                          outer.scratch(DType::uint8, static_cast<int64_t>(binding.bytes)));
    } else if (const Tensor* constant = binding.value->constant()) {
      binding.address = const_cast<void*>(constant->data());
    } else {
      places.emplace_back(&binding.address, trips.buffer<const float>(*binding.value));
    }
  }
  return [context, kernel, places] {
    for (const auto& [address, buffer] : places) *address = const_cast<float*>(buffer.get());
    kernel();
  };
}

Kernel recurrence(KernelContext& context) {
  Trips trips(
      context, 1, [](void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); },
      to_primitives);
  std::vector<Kernel> kernels;
  for (const Node* node : trips.body().nodes()) {
    if (!kernels.emplace_back(node_of_trip(*node, trips, context))) return {};
  }
  return trips.loop(in_sequence(std::move(kernels)));
}

}  // namespace

void add_recurrence_kernel(KernelTable& table) { table.add("Recurrence", recurrence); }

}  // namespace solder::reference
