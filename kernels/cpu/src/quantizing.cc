// From float32 to bytes, with one scale for the whole tensor.
#include <cmath>

#include "machine.h"
#include "solder/ir/op_attributes.h"

namespace solder::cpu {
namespace {

void quantize_all(const Machine& machine, const Quantizer& how, const float* x, int64_t count,
                  uint8_t* y) {
  machine.for_ranges(count, 1, [&](int64_t begin, int64_t end, int64_t /*part*/) {
    machine.vector->quantize(how, x + begin, end - begin, y + begin);
  });
}

Kernel quantize_linear(const Machine& machine, KernelContext& context) {
  const DType dtype = context.output_type().dtype;
  const auto precision =
      static_cast<DType>(context.attributes().as<attr::QuantizeLinear>().precision);
  if ((dtype != DType::uint8 && dtype != DType::int8) ||
      context.input_type(0).dtype != DType::float32 ||
      context.input_type(1).dtype != DType::float32 || element_count(context.input_sizes(1)) != 1 ||
      (context.node().input(2) && element_count(context.input_sizes(2)) != 1) ||
      (precision != DType::undefined && precision != DType::float32))
    return {};
  return [=, count = element_count(context.input_sizes(0)), x = context.input<float>(0),
          scale = context.input<float>(1), zero = context.optional_input(2),
          y = context.output<uint8_t>()] {
    const Quantizer how{
        .scale = *scale.get(),
        .zero = zero ? static_cast<int32_t>(read_element<int64_t>(zero.get(), dtype, 0)) : 0,
        .lowest = dtype == DType::int8 ? INT8_MIN : 0};
    quantize_all(machine, how, x.get(), count, y.get());
  };
}

Kernel quantize_dynamically(const Machine& machine, KernelContext& context) {
  const int64_t count = element_count(context.input_sizes(0));
  const int parts = machine.parts(count);
  return [=, x = context.input<float>(0), ends = context.scratch<Span>(parts),
          y = context.output_or_scratch<uint8_t>(0, count),
          scale = context.output_or_scratch<float>(1, 1),
          zero = context.output_or_scratch<uint8_t>(2, 1)] {
    std::fill_n(ends.get(), parts, Span());
    machine.for_ranges(count, 1, [&](int64_t begin, int64_t end, int64_t part) {
      ends.get()[part] = machine.vector->span_with_zero(x.get() + begin, end - begin);
    });
    const auto [least, most] =
        machine.vector->span_with_zero(&ends.get()->least, int64_t{2} * parts);
    *scale.get() = least == most ? 1 : (most - least) / UINT8_MAX;
    const float distance = -least;
    machine.vector->quantize({.scale = *scale.get()}, &distance, 1, zero.get());
    quantize_all(machine, {.scale = *scale.get(), .zero = *zero.get()}, x.get(), count, y.get());
  };
}

}  // namespace

void add_quantizing_kernels(const Kernels& kernels) {
  kernels.add_for_any_type("QuantizeLinear", quantize_linear);
  kernels.add("DynamicQuantizeLinear", quantize_dynamically);
}

}  // namespace solder::cpu
