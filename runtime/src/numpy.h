#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "solder/ir/error.h"
#include "solder/ir/tensor.h"

// NumPy's file formats, in memory.

namespace solder {

/// An array is sound, but holds such things as strings, dates, records or objects.
class NotNumbers : public Error {
 public:
  using Error::Error;
};

struct NpyHeader {
  DType dtype;
  Ints sizes;
  size_t offset;  ///< Of the elements.
  bool is_big_endian, is_fortran;

  static NpyHeader parse(std::string_view bytes);
};

Tensor parse_npy(std::string_view bytes);
std::string serialize_npy(const Tensor& tensor);
/// An array that holds no numbers is an error, or if it `may_be_spare`, a tensor with no type.
Tensors parse_npz(std::string_view bytes,
                  const std::function<bool(const std::string&)>& may_be_spare = {});
std::string serialize_npz(const Tensors& tensors);

}  // namespace solder
