#pragma once

#include "support/support.h"

namespace solder::test {

/// A few blocks that Solder fuses, each of which may be a little off: an odd constant or attribute,
/// an operand that broadcasts, an inner value that is shared or an output, an empty axis.
Text random_graph(uint64_t seed);

}  // namespace solder::test
