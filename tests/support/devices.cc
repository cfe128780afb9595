#include "support/devices.h"

#include <algorithm>
#include <cstdlib>

#include "solder/kernels/cpu.h"

namespace solder::test {
namespace {

std::shared_ptr<Device> strict_cuda() {
  return make_device("cuda", {.warn = [](const std::string& text) {
                       EXPECT_TRUE(text.starts_with("TopK ") || text.starts_with("DFT ") ||
                                   text.starts_with("RoiAlign "))
                           << text;
                     }});
}

std::shared_ptr<Device> real_cuda() {
  try {
    return strict_cuda();
  } catch (const Error& error) {
    if (!std::string_view(error.what()).starts_with("cannot ")) throw;
    return nullptr;
  }
}

std::shared_ptr<Device> emulated_cuda(const std::string& order) {
  const std::filesystem::path module = emulated_backend();
  if (!std::filesystem::exists(module)) {
    if (std::getenv("SOLDER_NO_SKIPS")) fail("{} was not built", module.string());
    return nullptr;
  }
  setenv("SOLDER_EMULATED_ORDER", order.c_str(), 1);
  // One of the orders also goes without cuBLASLt's epilogues.
  setenv("SOLDER_EMULATED_HEURISTICS", order == "reversed" ? "plain" : "", 1);
  const ScopedVariable backend("SOLDER_CUDA_BACKEND", module);
  return strict_cuda();
}

}  // namespace

std::filesystem::path emulated_backend() {
  const auto programs = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  return programs.parent_path() / "lib/libsolder_cuda_emulated.so";
}

std::shared_ptr<Device> device_named(const std::string& name) {
  const size_t last = name.rfind('_');
  if (name == "cuda") return real_cuda();
  if (name.starts_with("emulated_")) return emulated_cuda(name.substr(last + 1));
  if (!name.starts_with("cpu_")) return make_device(name);
  return make_cpu_device({std::stoi(name.substr(last + 1)), name.substr(4, last - 4)});
}

std::vector<std::string> fast_devices() {
  std::vector<std::string> names = {"cuda", "emulated_forward", "emulated_reversed",
                                    "emulated_shuffled"};
  for (const std::string& target : vector_targets()) names.push_back(str("cpu_{}_2", target));
  for (const int threads : {1, 3}) names.push_back(str("cpu_{}_{}", vector_targets()[0], threads));
  return names;
}

testing::AssertionResult matches_reference(const Text& text, const std::shared_ptr<Device>& device,
                                           const std::vector<std::string>& skipped) {
  struct Case {
    Graph graph;
    Tensors inputs, outputs;
  };
  const ExecutorOptions options{.seed = 0x123456789abcdef, .skipped = skipped};
  static std::map<std::string, std::vector<Case>>
      known;  // The reference runs once for all devices.
  std::vector<Case>& cases = known[text.inputs + text.nodes + text.constants];
  if (cases.empty()) {
    cases.push_back({parse(text)});
    if (Graph graph = parse(text); add_weighted_loss(graph)) {
      graph.remove_output("loss");  // It may cancel to nothing, which no tolerance describes.
      cases.push_back({std::move(graph)});
    }
    for (Case& c : cases) {
      c.inputs = generate_inputs(c.graph);
      c.outputs = Executor(c.graph, make_device("reference"), options).run(c.inputs);
    }
  }
  for (const Case& c : cases) {
    testing::AssertionResult result =
        agree(c.outputs, Executor(c.graph, device, options).run(c.inputs), {2e-5, 1e-6});
    if (!result) return result;
  }
  return testing::AssertionSuccess();
}

}  // namespace solder::test
