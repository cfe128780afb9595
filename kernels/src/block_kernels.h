#pragma once

#include "solder/kernels/block_steps.h"

namespace solder {

/// Linear is a block with nothing but its `project` stage.
Kernel block_forward(const BlockSteps& steps, KernelContext& context);
Kernel block_backward(const BlockSteps& steps, KernelContext& context);

}  // namespace solder
