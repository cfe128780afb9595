#pragma once

#include <string>
#include <string_view>

#include "solder/ir/tensor.h"

// NumPy's file formats, in memory.

namespace solder {

struct NpyHeader {
  DType dtype;
  Ints sizes;
  size_t offset;  ///< Of the elements.
  bool is_big_endian, is_fortran;

  static NpyHeader parse(std::string_view bytes);
};

Tensor parse_npy(std::string_view bytes);
std::string serialize_npy(const Tensor& tensor);
Tensors parse_npz(std::string_view bytes);
std::string serialize_npz(const Tensors& tensors);

}  // namespace solder
