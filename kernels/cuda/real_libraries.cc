// The emulator has a compiler and a cuDNN of its own in place of these.
#include "codegen/compiler.h"
#include "convolution/cudnn.h"

solder::cuda::Compiler solder::cuda::kernel_compiler(int capability) { return nvrtc(capability); }

void* solder::cuda::cudnn_function(const char* name) { return real_cudnn_function(name); }
