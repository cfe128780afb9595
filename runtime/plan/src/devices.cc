#include "modules.h"
#include "solder/ir/io.h"
#include "solder/kernels/cpu.h"
#include "solder/kernels/module.h"
#include "solder/kernels/reference.h"
#include "solder/runtime/executor.h"
#include "solder/runtime/version.h"

namespace solder {
namespace {

const DeviceModule& load_cuda_module() {
  const auto entry = reinterpret_cast<decltype(&solder_device_module)>(
      load_entry({.library = "libsolder_cuda.so",
                  .variable = "SOLDER_CUDA_BACKEND",
                  .symbol = "solder_device_module",
                  .title = "CUDA",
                  .needs = "the CUDA toolkit"}));
  if (const std::string_view version = entry()->version; version != build_version())
    fail("the CUDA back end is for Solder {}, and this is {}", version, build_version());
  return *entry();
}

}  // namespace

std::shared_ptr<Device> make_device(std::string_view name, const DeviceOptions& options) {
  if (options.threads < 0 || options.threads > 1024)
    fail("{} threads is not from 0 to 1024", options.threads);
  if (name != "cuda" && options.id != 0) fail("device '{}' has no id {}, only 0", name, options.id);
  if (name != "cuda" && !options.gpu.empty()) fail("--gpu needs --device cuda");
  if (name == "cpu") return make_cpu_device({options.threads, "", options.weights});
  if (name == "cuda") return load_cuda_module().make(options);
  if (name == "reference") return make_reference_device();
  fail("unknown device '{}'; choose from cpu, cuda, reference", name);
}

Version version() {
  Version result{build_version(), onnx_version()};
  try {
    const CudaVersions cuda = load_cuda_module().versions();
    result = {result.solder,     result.onnx,         cuda.cuda_built,
              cuda.cuda_running, cuda.cublaslt_built, cuda.cublaslt_running};
  } catch (const Error& error) {
    result.without_cuda = error.what();
  }
  return result;
}

std::string to_string(const Version& v) {
  const std::string own = str("solder {} (ONNX {})", v.solder, v.onnx);
  if (!v.without_cuda.empty()) return own + "\nno CUDA back end";
  return str("{}\nbuilt with CUDA {} and cuBLASLt {}\nrunning on {} and cuBLASLt {}", own,
             v.cuda_built, v.cublaslt_built,
             v.cuda_running.empty() ? "no driver" : "CUDA " + v.cuda_running, v.cublaslt_running);
}

}  // namespace solder
