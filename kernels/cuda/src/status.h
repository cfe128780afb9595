#pragma once

#include <cublasLt.h>

#include <memory>

#include "gpu/kernels.h"

namespace solder::cuda {

/// Throws an `Error` that names `call`, unless it succeeded.
void check(cublasStatus_t status, const char* call);

/// Owns a handle of CUDA's, which is a pointer to a type that it hides.
template <class Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

/// The handle that `create(&handle, args...)` gives.
template <class Handle, class Status, class Create, class... Args>
Owned<Handle> make_owned(const char* call, Status (*destroy)(Handle), Create create, Args... args) {
  Handle handle = nullptr;
  check(create(&handle, args...), call);
  return {handle, destroy};
}

}  // namespace solder::cuda
