// Runs one model in ONNX Runtime, as protocol.h says. It shares no code with what it judges.
#define ORT_API_MANUAL_INIT
#include <dlfcn.h>
#include <fcntl.h>
#include <malloc.h>
#include <onnxruntime_cxx_api.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <span>
#include <stdexcept>

#include "protocol.h"

namespace solder::judge {
namespace {

using Arrays = std::vector<Array>;
using Words = std::span<char* const>;

/// Returns its version.
std::string load_library(const char* path) {
  void* library = dlopen(path, RTLD_NOW);
  void* entry = library ? dlsym(library, "OrtGetApiBase") : nullptr;
  if (!entry) throw std::runtime_error(dlerror());
  const OrtApiBase& base = *reinterpret_cast<decltype(&OrtGetApiBase)>(entry)();
  std::string version = base.GetVersionString();
  const OrtApi* api = base.GetApi(ORT_API_VERSION);
  if (!api)
    throw std::runtime_error(version + " is older than 1." + std::to_string(ORT_API_VERSION));
  Ort::InitApi(api);
  return version;
}

/// It stays mapped.
std::span<char> map_file(const char* path) {
  const int file = open(path, O_RDONLY);
  const off_t size = lseek(file, 0, SEEK_END);
  void* bytes = size > 0 ? mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0) : nullptr;
  if (size < 0 || bytes == MAP_FAILED)
    throw std::runtime_error(std::string("cannot read ") + path + ": " + std::strerror(errno));
  close(file);
  return {static_cast<char*>(bytes), static_cast<size_t>(size)};
}

/// Two of these run at once.
int thread_count() {
  constexpr int kMost = 8;
  cpu_set_t cores;
  const int count = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
  return std::clamp(count / 2, 1, kMost);
}

Ort::Session open_session(const Ort::Env& environment, const char* model, Words data) {
  Ort::SessionOptions options;
  options.SetGraphOptimizationLevel(ORT_DISABLE_ALL);
  options.SetIntraOpNumThreads(thread_count());
  // In this mode it plans no reuse of buffers, which takes quadratic time and trusts axis names.
  options.SetExecutionMode(ORT_PARALLEL);
  options.SetInterOpNumThreads(2);  // With one, it would leave that mode.
  options.AddConfigEntry("session.inter_op.allow_spinning", "0");
  options.DisableMemPattern();
  options.AddConfigEntry("session.intra_op.allow_spinning", "0");
  options.AddConfigEntry("session.load_model_format", "ONNX");
  for (size_t i = 0; i + 1 < data.size(); i += 2) {
    const std::span<char> bytes = map_file(data[i + 1]);
    options.AddExternalInitializersFromFilesInMemory({data[i]}, {bytes.data()}, {bytes.size()});
  }
  const std::span<char> bytes = map_file(model);
  return {environment, bytes.data(), bytes.size(), options};
}

/// A sequence or a map becomes its parts, and strings become their bytes.
void add_arrays(const std::string& name, const Ort::Value& value, Arrays& arrays) {
  if (!value || !value.HasValue()) return;
  if (!value.IsTensor()) {
    const Ort::AllocatorWithDefaultOptions allocator;
    for (int i = 0; i < static_cast<int>(value.GetCount()); ++i)
      add_arrays(name + "[" + std::to_string(i) + "]", value.GetValue(i, allocator), arrays);
    return;
  }
  const Ort::TensorTypeAndShapeInfo type = value.GetTensorTypeAndShapeInfo();
  Array& array = arrays.emplace_back(name, type.GetElementType(), type.GetShape());
  if (array.dtype == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING) {
    for (size_t i = 0; i < type.GetElementCount(); ++i)
      array.bytes += value.GetStringTensorElement(i) + '\0';
  } else if (const size_t count = value.GetTensorSizeInBytes()) {
    array.bytes.assign(static_cast<const char*>(value.GetTensorRawData()), count);
  }
}

Arrays run(Ort::Session& session, Arrays& inputs) {
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeCPU);
  std::vector<const char*> input_names;
  std::vector<Ort::Value> values;
  for (auto& [name, dtype, sizes, bytes] : inputs) {
    input_names.push_back(name.c_str());
    values.push_back(Ort::Value::CreateTensor(memory, bytes.data(), bytes.size(), sizes.data(),
                                              sizes.size(),
                                              static_cast<ONNXTensorElementDataType>(dtype)));
  }
  const std::vector<std::string> names = session.GetOutputNames();
  std::vector<const char*> output_names;
  for (const std::string& name : names) output_names.push_back(name.c_str());
  const std::vector<Ort::Value> results = session.Run(
      {}, input_names.data(), values.data(), values.size(), output_names.data(), names.size());
  Arrays outputs;
  for (size_t i = 0; i < names.size(); ++i) add_arrays(names[i], results[i], outputs);
  return outputs;
}

/// Sends what `action` returns, or why it failed. Returns whether it did not.
template <class Action>
bool answer(const Channel& channel, Action action) {
  Reply reply;
  try {
    reply = action();
  } catch (const std::exception& error) {
    const auto* own = dynamic_cast<const Ort::Exception*>(&error);
    reply = {Status::failed, error.what()};
    if (own && own->GetOrtErrorCode() == ORT_NOT_IMPLEMENTED) reply.status = Status::no_kernel;
    if (reply.text.find("bad_alloc") != std::string::npos) reply.status = Status::no_memory;
  }
  channel.send(reply);
  return reply.status == Status::done;
}

void serve(Words words) {
  const Channel channel(STDIN_FILENO);
  if (!answer(channel, [&] { return Reply{.text = load_library(words[0])}; })) return;
  const Ort::Env environment(ORT_LOGGING_LEVEL_FATAL);
  Ort::ThrowOnError(Ort::GetApi().DisableTelemetryEvents(environment));
  const rlimit memory{std::stoull(words[1]), std::stoull(words[1])};
  setrlimit(RLIMIT_DATA, &memory);
  const auto allow_seconds = [](const char* word) {
    const itimerval time{.it_value = {.tv_sec = std::stol(word)}};
    setitimer(ITIMER_PROF, &time, nullptr);
  };

  allow_seconds(words[2]);
  Ort::Session session(nullptr);
  const auto load = [&] {
    session = open_session(environment, words[4], words.subspan(5));
    return Reply();
  };
  if (!answer(channel, load)) return;
  while (true) {
    auto inputs = channel.receive<Arrays>();
    allow_seconds(words[3]);
    answer(channel, [&] { return Reply{.arrays = run(session, inputs)}; });
  }
}

}  // namespace
}  // namespace solder::judge

int main(int argc, char** argv) {
  constexpr int kLeastWords = 6;
  if (argc < kLeastWords) return 2;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const rlimit none{};
  setrlimit(RLIMIT_CORE, &none);  // A core file would hold the user's inputs.
  // Loading copies each weight several times, and memory that is used again costs no page faults.
  constexpr int kLargestFromHeap = 32 << 20;
  mallopt(M_MMAP_THRESHOLD, kLargestFromHeap);
  mallopt(M_TRIM_THRESHOLD, -1);
  try {
    solder::judge::serve({argv + 1, argv + argc});
  } catch (const solder::judge::HungUp&) {
    return 0;
  }
  return 1;
}
