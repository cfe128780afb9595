// Generated kernels. The host compiler makes a shared library of each one's very text, and the
// stand-ins for CUDA's library calls load that.
#include <dlfcn.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <set>
#include <sstream>

#include "codegen/cache.h"
#include "codegen/compiler.h"
#include "emulator.h"
#include "simt.h"
#include "solder/ir/file.h"
#include "solder/kernels/device.h"
#include "tally.h"

// NOLINTBEGIN(readability-identifier-naming): the header names these types.
struct CUkern_st {
  void (*run)(const void* argument) = nullptr;
  void (*poison)() = nullptr;
  size_t argument_bytes = 0;
};
struct CUlib_st {
  solder::Descriptor file;  // While it is open, no other library has its path.
  void* handle = nullptr;
  CUkern_st kernel;
};
// NOLINTEND(readability-identifier-naming)

namespace solder::emulator {

extern const char* const kHostPrelude;
extern const char* const kHostCompiler;

namespace {

struct Hooks {
  const uint3 *thread = &threadIdx, *block = &blockIdx;
  void (*at_barrier)(const char*, unsigned) = barrier;
  const uint64_t* (*at_exchange)(unsigned, uint64_t) = exchange;
  void (*read)(const void*, size_t) = tally::read;
  void (*wrote)(const void*, size_t) = tally::wrote;
};

std::set<const void*>& loaded_kernels() {
  static auto* const kKernels = new std::set<const void*>;  // Static devices outlive any other.
  return *kKernels;
}

Descriptor file_with(std::string_view bytes) {
  Descriptor file(memfd_create("kernel", MFD_CLOEXEC));
  if (!file || write(file.get(), bytes.data(), bytes.size()) != std::ssize(bytes))
    throw DeviceFailure(str("the emulator cannot make a file: {}", system_reason()));
  return file;
}
std::string path_of(const Descriptor& file) { return str("/proc/{}/fd/{}", getpid(), file.get()); }

/// An image is the sizes of the text and of the library, and then those two.
std::string compile_on_host(std::vector<std::string> command, const std::string& text) {
  const Descriptor source = file_with(
      kHostPrelude + text + "extern \"C\" const long simt_argument_bytes = sizeof(Arguments);\n");
  const Descriptor result = file_with("");
  command.insert(command.end(), {"-x", "c++", path_of(source), "-o", path_of(result)});
  std::vector<char*> words;
  for (std::string& word : command) words.push_back(word.data());
  words.push_back(nullptr);
  pid_t child = 0;
  int status = 1;
  if (posix_spawn(&child, words[0], nullptr, nullptr, words.data(), environ) != 0 ||
      waitpid(child, &status, 0) != child || status != 0)
    throw DeviceFailure(str("{} cannot compile a generated kernel", command[0]));
  const std::string library = read_file(path_of(result));
  return str("{} {}\n{}{}", text.size(), library.size(), text, library);
}

void give_to_nvrtc(const std::string& text) {
  const cuda::Compiler real = cuda::nvrtc(capability());
  const std::string key = real.identity + '\n' + text;
  if (!cuda::cached(key)) cuda::keep_in_cache(key, real.compile(text));
}

cudaError_t library_call(std::string_view name, const std::function<void()>& body) {
  return static_cast<cudaError_t>(answer(name, cudaErrorUnknown, body));
}

const CUkern_st& kernel_at(const void* kernel) {
  require(loaded_kernels().contains(kernel), cudaErrorInvalidDeviceFunction,
          "that is not a kernel");
  return *static_cast<const CUkern_st*>(kernel);
}

void run_thread(void (*erased)(), const void* argument) {
  const auto* kernel = reinterpret_cast<const CUkern_st*>(erased);
  if (is_first_of_block()) kernel->poison();
  kernel->run(argument);
}

}  // namespace
}  // namespace solder::emulator

using namespace solder::emulator;

solder::cuda::Compiler solder::cuda::kernel_compiler(int /*capability*/) {
  std::vector<std::string> command = {kHostCompiler,
                                      "-std=c++17",
                                      "-O1",
                                      "-mf16c",
                                      "-w",
                                      "-pipe",
                                      "-shared",
                                      "-fPIC",
                                      "-nostdlib",
                                      "-fno-exceptions",
                                      "-fno-strict-aliasing",
                                      "-fno-math-errno",
                                      "-Wl,-z,noseparate-code,-Bsymbolic"};
  if (!setting("COUNTS").empty()) {
    command.insert(command.end(), {"-Og", "-fsanitize=kernel-address",
                                   "--param=asan-instrumentation-with-call-threshold=0"});
  }
  return {join(command, " ") + kHostPrelude,
          [command](const std::string& text) { return compile_on_host(command, text); }};
}

cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void* image,
                                cudaJitOption* /*options*/, void** /*values*/, unsigned /*count*/,
                                cudaLibraryOption* /*own_options*/, void** /*own_values*/,
                                unsigned /*own_count*/) {
  return library_call(__func__, [&] {
    require(!is_capturing(), cudaErrorStreamCaptureUnsupported,
            "not permitted while a stream is capturing");
    const char* text = std::strchr(static_cast<const char*>(image), '\n') + 1;
    size_t text_bytes = 0;
    size_t library_bytes = 0;
    std::istringstream(std::string(static_cast<const char*>(image), text)) >> text_bytes >>
        library_bytes;
    if (!setting("NVRTC").empty()) give_to_nvrtc({text, text_bytes});

    auto loaded = std::make_unique<CUlib_st>(file_with({text + text_bytes, library_bytes}));
    loaded->handle = dlopen(path_of(loaded->file).c_str(), RTLD_NOW);
    if (!loaded->handle) throw Refusal{cudaErrorInvalidKernelImage, dlerror()};
    const auto find = [&](const char* name) { return dlsym(loaded->handle, name); };
    *static_cast<Hooks*>(find("simt")) = {};
    loaded->kernel = {reinterpret_cast<void (*)(const void*)>(find("run")),
                      reinterpret_cast<void (*)()>(find("simt_poison")),
                      *static_cast<const size_t*>(find("simt_argument_bytes"))};
    loaded_kernels().insert(&loaded->kernel);
    *library = loaded.release();
  });
}

cudaError_t cudaLibraryUnload(cudaLibrary_t library) {
  const std::unique_ptr<CUlib_st> owner(library);
  loaded_kernels().erase(&library->kernel);
  dlclose(library->handle);
  return cudaSuccess;
}

cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t library, const char* name) {
  return library_call(__func__, [&] {
    require(std::string_view(name) == "run", cudaErrorSymbolNotFound, "there is no such kernel");
    *kernel = &library->kernel;
  });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  return library_call(__func__, [&] {
    kernel_at(kernel);
    *attributes = {};
  });
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  size_t bytes = 0;
  const cudaError_t status =
      library_call(__func__, [&] { bytes = kernel_at(kernel).argument_bytes; });
  if (status != cudaSuccess) return status;
  return launch_kernel(
      {run_thread, reinterpret_cast<void (*)()>(const_cast<void*>(kernel)), arguments[0], bytes},
      grid, block, shared_bytes, stream);
}
