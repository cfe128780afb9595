#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "solder/kernels/device.h"

namespace solder {

/// Plain loops that accumulate in float64, for any numeric type: the judge of the other devices.
/// Composite and grad ops have no kernel here, and run through their decompositions.
const KernelTable& reference_kernels();
std::shared_ptr<Device> make_reference_device();

/// The outputs of a pure node with static shapes and constant inputs, by slot. Empty if the node
/// is not one, or has no reference kernel. Throws where running it would.
std::optional<std::vector<Tensor>> evaluate(const Node& node);

}  // namespace solder
