#include "solder/ir/packed_blocks.h"

#include "elements.h"

namespace solder::reference {
namespace {

Kernel dequantize_blocks(KernelContext& context) {
  if (!is_all_numeric(context.node())) return {};
  const Value* zero = context.node().input(2);
  return [a = context.attributes().as<attr::PackedBlocks>(), codes = context.input<uint8_t>(0),
          scales = Reader<double>(context, 1), zeros = Reader<double>(context, 2),
          packed_zeros = zero && zero->dtype() == DType::uint8 ? context.input<uint8_t>(2)
                                                               : Buffer<const uint8_t>(),
          y = Writer(context)] {
    const auto code_at = [&](const uint8_t* row, int64_t i) -> double {
      return (row[i * a.bits / 8] >> (i * a.bits % 8)) & ((1 << a.bits) - 1);
    };
    const int64_t blocks = a.blocks();
    for (int64_t n = 0; n < a.rows; ++n) {
      const uint8_t* row = codes.get() + n * a.bytes_for(blocks * a.block_size);
      for (int64_t b = 0; b < blocks; ++b) {
        const double scale = scales[n * blocks + b];
        const double offset = packed_zeros
                                  ? code_at(packed_zeros.get() + n * a.bytes_for(blocks), b)
                              : zeros ? zeros[n * blocks + b]
                                      : a.usual_zero();
        for (int64_t k = b * a.block_size; k < std::min((b + 1) * a.block_size, a.columns); ++k)
          y.set(n * a.columns + k, (code_at(row, k) - offset) * scale);
      }
    }
  };
}

}  // namespace

void add_packed_blocks_kernel(KernelTable& table) {
  table.add("DequantizeBlocks", dequantize_blocks);
}

}  // namespace solder::reference
