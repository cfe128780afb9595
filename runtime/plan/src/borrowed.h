#pragma once

#include "solder/kernels/device.h"

namespace solder {

/// A tensor whose elements are at that address, on any device.
inline Tensor view_of(const void* data, DType dtype, const Ints& sizes, const Memory& owner = {}) {
  return {dtype, sizes, std::shared_ptr<char>(owner, static_cast<char*>(const_cast<void*>(data))),
          byte_size(dtype, sizes)};
}

}  // namespace solder
