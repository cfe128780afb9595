#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "solder/ir/error.h"
#include "solder/ir/file.h"
#include "solder/ir/tensor.h"

// NumPy's file formats.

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
/// All of an `.npy` file that comes before the elements.
std::string npy_header(const Tensor& tensor);
/// Sees each array as it is read, and may put one that takes less memory in its place.
using ArrayTaker = std::function<void(const std::string& name, Tensor& array)>;
/// An array that holds no numbers is an error, or if it `may_be_spare`, a tensor with no type.
Tensors parse_npz(std::string_view bytes,
                  const std::function<bool(const std::string&)>& may_be_spare = {},
                  const ArrayTaker& take = {});
/// It lets go of the file's memory as it reads.
Tensors read_npz(const MappedFile& file, const ArrayTaker& take);

/// Copies `count` bytes of the elements of the array of that name, from `offset` on.
using ElementReader =
    std::function<void(const std::string& name, void* host, size_t offset, size_t count)>;
/// It holds little of the archive in memory at a time.
void write_npz(PendingFile& file, const Tensors& tensors, const ElementReader& read);
void write_npz(PendingFile& file, const Tensors& tensors);

}  // namespace solder
