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
#include "solder/runtime/settings.h"

namespace solder::python {

namespace nb = nanobind;
using Released = nb::call_guard<nb::gil_scoped_release>;
using Names = std::vector<std::string>;
using Array = nb::ndarray<nb::ro>;
using Arrays = std::map<std::string, std::pair<Array, bool>>;

inline std::string_view bytes_in(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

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

/// The caller keeps the arrays alive, and may have mapped them. Those on the GPU `gpu`, if there is
/// one, go to `on_gpu` instead.
inline Tensors views_of(const Arrays& arrays, std::optional<int> gpu = {},
                        Tensors* on_gpu = nullptr) {
  Tensors tensors;
  for (const auto& [name, array] : arrays) {
    const ExternalData external = external_of(array.first, array.second);
    const bool is_on_gpu = external.device == "cuda" && external.device_id == gpu;
    if (external.device != "cpu" && !is_on_gpu)
      fail("data must be on cpu{}, but '{}' is on {}:{}", gpu ? str(" or cuda:{}", *gpu) : "", name,
           external.device, external.device_id);
    const std::shared_ptr<char> bytes(std::shared_ptr<void>(),
                                      static_cast<char*>(const_cast<void*>(external.data)));
    (is_on_gpu ? *on_gpu : tensors)[name] = {external.dtype, external.sizes, bytes,
                                             byte_size(external.dtype, external.sizes)};
  }
  return tensors;
}

/// One that is missing or None is not given.
inline Settings settings_of(const nb::dict& given) {
  Settings settings;
  Settings::for_each([&]<class T>(const char* name, T Settings::* member) {
    if (!given.contains(name) || given[name].is_none()) return;
    const bool is_mistaken_text =
        !std::is_same_v<T, Settings::Text> && nb::isinstance<nb::str>(given[name]);
    if (is_mistaken_text || !nb::try_cast(given[name], settings.*member))
      throw nb::type_error(str("{} has the wrong type", name).c_str());
  });
  return settings;
}

void bind_planning(nb::module_& m);
void bind_predictor(nb::module_& m);
void bind_training(nb::module_& m);

}  // namespace solder::python
