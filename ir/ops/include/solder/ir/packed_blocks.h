#pragma once

#include "solder/ir/tensor.h"

namespace solder::attr {

/// Of MatMulNBits and DequantizeBlocks. Each row of the weight is cut into blocks with a scale and
/// a zero point each. Codes are packed from a byte's lowest bits, and each row starts a byte.
struct PackedBlocks {
  int64_t rows = 0, columns = 0, block_size = 0;
  int64_t bits = 4;
  void each(auto field) {
    field.required("N", rows);
    field.required("K", columns);
    field.required("block_size", block_size);
    field("bits", bits);
  }

  int64_t blocks() const { return (columns + block_size - 1) / block_size; }
  int64_t codes_in_a_byte() const { return 8 / bits; }
  /// Of one row.
  int64_t bytes_for(int64_t codes) const { return (codes * bits + 7) / 8; }
  double usual_zero() const { return 1 << (bits - 1); }

  int code_at(const uint8_t* row, int64_t i) const {
    return (row[i * bits / 8] >> (i * bits % 8)) & ((1 << bits) - 1);
  }
  /// `zeros` are packed as codes are if they are uint8, and may be null.
  double zero_of(const void* zeros, DType dtype, int64_t row, int64_t block) const {
    if (!zeros) return usual_zero();
    if (dtype != DType::uint8) return read_element<double>(zeros, dtype, row * blocks() + block);
    return code_at(static_cast<const uint8_t*>(zeros) + row * bytes_for(blocks()), block);
  }
};

}  // namespace solder::attr
