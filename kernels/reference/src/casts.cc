// Kernels that change the element type.
#include <cstring>

#include "elements.h"
#include "solder/ir/op_attributes.h"
#include "solder/ir/small_types.h"

namespace solder::reference {
namespace {

SmallRounding small_rounding_of(const attr::Rounding& given) {
  using enum SmallRounding::Toward;
  for (const auto& [name, toward] : {std::pair("up", up), {"down", down}, {"nearest", nearest}}) {
    if (given.round_mode == name) return {given.saturate, toward};
  }
  fail("there is no round_mode '{}'", given.round_mode);
}

Kernel cast_to_small(KernelContext& context) {
  const DType to = context.output_type().dtype;
  return [to, x = Reader<double>(context, 0), y = context.output(),
          rounding = small_rounding_of(context.attributes().as<attr::Rounding>()),
          count = element_count(context.output_sizes()),
          bytes = byte_size(to, context.output_sizes())] {
    std::memset(y.get(), 0, bytes);  // The elements may not fill the last byte.
    for (int64_t i = 0; i < count; ++i) write_small(y.get(), to, i, x[i], rounding);
  };
}

template <class T>
Kernel cast_by_way_of(KernelContext& context) {
  return [x = Reader<T>(context, 0), y = Writer(context),
          count = element_count(context.output_sizes())] {
    for (int64_t i = 0; i < count; ++i) y.set(i, x[i]);
  };
}

Kernel cast_elements(KernelContext& context) {
  const DType from = context.input_type(0).dtype, to = context.output_type().dtype;
  if (!is_numeric(from) && !is_small(from)) return {};
  if (is_small(to)) return cast_to_small(context);
  if (!is_numeric(to)) return {};
  const bool keeps_bits = is_integral(from) && (from != DType::uint64 || is_integral(to));
  return keeps_bits ? cast_by_way_of<int64_t>(context) : cast_by_way_of<double>(context);
}

Kernel cast_bits(KernelContext& context) {
  return [x = context.input(0), y = context.output(),
          bytes = byte_size(context.output_type().dtype, context.output_sizes())] {
    std::memcpy(y.get(), x.get(), bytes);
  };
}

}  // namespace

void add_cast_kernels(KernelTable& table) {
  table.add("Cast", cast_elements);
  table.add("BitCast", cast_bits);
}

}  // namespace solder::reference
