#pragma once

#include <dlpack/dlpack.h>

#include "solder/runtime/predictor.h"

// Only a program that includes this needs DLPack's header.

namespace solder {

struct DlpackType {
  uint8_t code, bits;
  DType dtype;
};
inline constexpr DlpackType kDlpackTypes[] = {
    {kDLFloat, 16, DType::float16}, {kDLFloat, 32, DType::float32},
    {kDLFloat, 64, DType::float64}, {kDLBfloat, 16, DType::bfloat16},
    {kDLInt, 8, DType::int8},       {kDLInt, 16, DType::int16},
    {kDLInt, 32, DType::int32},     {kDLInt, 64, DType::int64},
    {kDLUInt, 8, DType::uint8},     {kDLUInt, 16, DType::uint16},
    {kDLUInt, 32, DType::uint32},   {kDLUInt, 64, DType::uint64},
    {kDLBool, 8, DType::boolean}};

/// For what `Handle::in_place` gives. It points into `external`, which must outlive it.
inline DLTensor to_dlpack(ExternalData& external) {
  for (const auto& [code, bits, dtype] : kDlpackTypes) {
    if (dtype != external.dtype) continue;
    return {.data = const_cast<void*>(external.data),
            .device = {external.device == "cuda" ? kDLCUDA : kDLCPU, external.device_id},
            .ndim = static_cast<int32_t>(external.sizes.size()),
            .dtype = {code, bits, 1},
            .shape = external.sizes.data()};
  }
  fail("DLPack has no type for {}", external.dtype);
}

/// For `Handle::share_external_data` and `Handle::copy_to`. Throws unless the tensor is dense and
/// row-major, of a type and on a device that Solder has. A `DLTensor` says nothing of work still
/// under way, so ask its producer for it on `Predictor::stream`, before each run.
inline ExternalData from_dlpack(const DLTensor& tensor) {
  ExternalData external{.sizes = Ints(tensor.shape, tensor.shape + tensor.ndim)};
  if (tensor.data) external.data = static_cast<const char*>(tensor.data) + tensor.byte_offset;
  for (const auto& [code, bits, dtype] : kDlpackTypes) {
    if (code == tensor.dtype.code && bits == tensor.dtype.bits && tensor.dtype.lanes == 1)
      external.dtype = dtype;
  }
  if (external.dtype == DType::undefined)
    fail("DLPack's type {} of {} bits and {} lanes is not supported", int{tensor.dtype.code},
         int{tensor.dtype.bits}, int{tensor.dtype.lanes});

  const DLDeviceType device = tensor.device.device_type;
  if (device == kDLCUDA) {
    external.device = "cuda";
    external.device_id = tensor.device.device_id;
  } else if (device != kDLCPU && device != kDLCUDAHost) {
    fail("DLPack's device {} is neither cpu nor cuda", static_cast<int>(device));
  }
  const bool has_strides = tensor.strides != nullptr && element_count(external.sizes) > 0;
  for (int64_t axis = tensor.ndim - 1, dense = 1; has_strides && axis >= 0;
       dense *= tensor.shape[axis--]) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != dense)
      fail("axis {} of a shared tensor needs stride {}, but has {}", axis, dense,
           tensor.strides[axis]);
  }
  return external;
}

}  // namespace solder
