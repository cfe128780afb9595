// The emulator has a compiler of its own in place of this.
#include "codegen/compiler.h"

solder::cuda::Compiler solder::cuda::kernel_compiler(int capability) { return nvrtc(capability); }
