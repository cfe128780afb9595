// The emulator has a compiler, a cuDNN and an NCCL of its own in place of these.
#include "codegen/compiler.h"
#include "convolution/cudnn.h"
#include "loading.h"
#include "nccl/nccl.h"

solder::cuda::Compiler solder::cuda::kernel_compiler(int capability) { return nvrtc(capability); }

void* solder::cuda::cudnn_function(const char* name) { return kCudnnLibrary.function(name); }

void* solder::cuda::nccl_function(const char* name) { return kNcclLibrary.function(name); }
