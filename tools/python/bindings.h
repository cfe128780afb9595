// What the parts of the Python module share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "solder/runtime/dlpack.h"

namespace solder::python {

namespace nb = nanobind;
using Released = nb::call_guard<nb::gil_scoped_release>;
using Names = std::vector<std::string>;
using Array = nb::ndarray<nb::ro>;
using Arrays = std::map<std::string, std::pair<Array, bool>>;

/// NumPy can hand bfloat16 over only as uint16.
inline ExternalData external_of(const Array& array, bool is_bfloat16) {
  const auto [code, bits, lanes] = array.dtype();
  ExternalData external =
      from_dlpack({.data = const_cast<void*>(array.data()),
                   .device = {static_cast<DLDeviceType>(array.device_type()), array.device_id()},
                   .ndim = static_cast<int>(array.ndim()),
                   .dtype = {code, bits, lanes},
                   .shape = const_cast<int64_t*>(array.shape_ptr()),
                   .strides = const_cast<int64_t*>(array.stride_ptr())});
  if (is_bfloat16) external.dtype = DType::bfloat16;
  return external;
}

void bind_training(nb::module_& m);

}  // namespace solder::python
