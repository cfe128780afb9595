#pragma once

#include <cstdint>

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
};

}  // namespace solder::attr
