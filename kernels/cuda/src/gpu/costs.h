// Each kernel's name, bytes and flops, as a plan lists them.
#pragma once

#include "kernels.h"

namespace solder::cuda {

Launch cost_of(const Map& args);
Launch cost_of(const AddLines& args);
Launch cost_of(const Copy& args);
Launch cost_of(const Gather& args);
Launch cost_of(const GatherGrad& args);
Launch cost_of(const PadCodes& args);
Launch cost_of(const Rescale& args);
Launch cost_of(const AnyMap& args);
Launch cost_of(const AnyReduce& args);
Launch cost_of(const AnyScan& args);
Launch cost_of(const AnyScatter& args);
/// One stage, which leaves `parts` sums of each line.
Launch cost_of(const Sum& args, int64_t parts);

}  // namespace solder::cuda
