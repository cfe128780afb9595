// DequantizeBlocks, for a weight that the plan does not keep unpacked.
#include "solder/ir/packed_blocks.h"

#include "machine.h"

namespace solder::cpu {
namespace {

template <int kBits>
void unpack_block(const uint8_t* codes, int64_t count, float zero, float scale, float* y) {
  constexpr int kInAByte = 8 / kBits;
  const auto value = [&](int64_t byte, int64_t part) {
    return (static_cast<float>((codes[byte] >> (part * kBits)) & ((1 << kBits) - 1)) - zero) *
           scale;
  };
  const int64_t whole = count / kInAByte;
#pragma omp simd
  for (int64_t byte = 0; byte < whole; ++byte) {
    for (int part = 0; part < kInAByte; ++part) y[byte * kInAByte + part] = value(byte, part);
  }
  for (int64_t k = whole * kInAByte; k < count; ++k) y[k] = value(whole, k % kInAByte);
}

Kernel unpack_weight(const Machine& machine, KernelContext& context) {
  const auto a = context.attributes().as<attr::PackedBlocks>();
  const auto unpack = a.bits == 2   ? unpack_block<2>
                      : a.bits == 4 ? unpack_block<4>
                                    : unpack_block<8>;
  return [=, codes = context.input<uint8_t>(0), scales = context.input<float>(1),
          zeros = context.optional_input(2), y = context.output<float>(), blocks = a.blocks()] {
    machine.for_ranges(a.rows, a.columns, [&](int64_t begin, int64_t end, int64_t) {
      for (int64_t n = begin; n < end; ++n) {
        for (int64_t b = 0; b < blocks; ++b) {
          const int64_t first = b * a.block_size;
          unpack(codes.get() + (n * blocks + b) * a.bytes_for(a.block_size),
                 std::min(a.block_size, a.columns - first),
                 static_cast<float>(a.zero_of(zeros.get(), zeros.dtype(), n, b)),
                 scales.get()[n * blocks + b], y.get() + n * a.columns + first);
        }
      }
    });
  };
}

}  // namespace

void add_packed_blocks_kernel(const Kernels& kernels) {
  kernels.add("DequantizeBlocks", unpack_weight);
}

}  // namespace solder::cpu
