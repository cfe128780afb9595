#include "solder/ir/packed_blocks.h"

#include "elements.h"

namespace solder::reference {
namespace {

Kernel dequantize_blocks(KernelContext& context) {
  if (!is_all_numeric(context.node())) return {};
  return [a = context.attributes().as<attr::PackedBlocks>(), codes = context.input<uint8_t>(0),
          scales = Reader<double>(context, 1), zeros = context.optional_input(2),
          y = Writer(context)] {
    const int64_t blocks = a.blocks();
    for (int64_t n = 0; n < a.rows; ++n) {
      const uint8_t* row = codes.get() + n * a.bytes_for(blocks * a.block_size);
      for (int64_t b = 0; b < blocks; ++b) {
        const double scale = scales[n * blocks + b];
        const double zero = a.zero_of(zeros.get(), zeros.dtype(), n, b);
        for (int64_t k = b * a.block_size; k < std::min((b + 1) * a.block_size, a.columns); ++k)
          y.set(n * a.columns + k, (a.code_at(row, k) - zero) * scale);
      }
    }
  };
}

}  // namespace

void add_packed_blocks_kernel(KernelTable& table) {
  table.add("DequantizeBlocks", dequantize_blocks);
}

}  // namespace solder::reference
