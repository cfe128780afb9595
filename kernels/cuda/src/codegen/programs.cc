#include "codegen/programs.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>

#include "codegen/cache.h"

namespace solder::cuda {

const Programs::Program& Programs::request(std::string text) {
  const auto [entry, is_new] = programs_.try_emplace(std::move(text));
  if (is_new) pending_.push_back(&*entry);
  return entry->second;
}

void Programs::load() {
  if (pending_.empty()) return;
  const Compiler& compiler =
      compiler_ ? *compiler_ : compiler_.emplace(kernel_compiler(capability_));
  std::vector<std::string> binaries(pending_.size());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < binaries.size(); i = next++) {
      const std::string key = compiler.identity + '\n' + pending_[i]->first;
      const std::optional<std::string> known = cached(key);
      binaries[i] = known ? *known : compiler.compile(pending_[i]->first);
      if (!known) keep_in_cache(key, binaries[i]);
    }
  };
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 <
         std::min<size_t>(binaries.size(), std::thread::hardware_concurrency()))
    helpers.push_back(std::async(std::launch::async, work));
  work();
  for (std::future<void>& helper : helpers) helper.get();

  for (size_t i = 0; i < binaries.size(); ++i) {
    Program& program = pending_[i]->second;
    program.library = make_owned("cudaLibraryLoadData", cudaLibraryUnload, cudaLibraryLoadData,
                                 binaries[i].c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0);
    check(cudaLibraryGetKernel(&program.kernel, program.library.get(), "run"),
          "cudaLibraryGetKernel");
    // This loads it into the context, which its first launch must not do during a capture.
    cudaFuncAttributes unused{};
    check(cudaFuncGetAttributes(&unused, static_cast<const void*>(program.kernel)),
          "cudaFuncGetAttributes");
  }
  pending_.clear();
}

}  // namespace solder::cuda
