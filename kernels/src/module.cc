#include "solder/kernels/module.h"

namespace solder {

const char* build_version() { return SOLDER_VERSION; }

}  // namespace solder
