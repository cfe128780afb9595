#include "capture.h"

#include <algorithm>
#include <set>
#include <utility>

namespace solder::cuda {
namespace {

bool conflict(const Task& a, const Task& b) {
  const auto start = [](const Touch& x) { return reinterpret_cast<uintptr_t>(x.address); };
  return std::ranges::any_of(a.touches, [&](const Touch& x) {
    return std::ranges::any_of(b.touches, [&](const Touch& y) {
      return (x.writes || y.writes) && start(x) < start(y) + y.bytes &&
             start(y) < start(x) + x.bytes;
    });
  });
}

}  // namespace

Capture::Capture(cudaStream_t stream) : stream_(stream) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "cudaStreamBeginCapture");
}

Capture::~Capture() {
  if (cudaGraph_t graph = nullptr; stream_ && cudaStreamEndCapture(stream_, &graph) == cudaSuccess)
    cudaGraphDestroy(graph);
}

void Capture::add(const Task& task) {
  // From the latest back, so that no edge is made which others imply.
  std::vector<uint64_t> follows(added_.size() / 64 + 1);
  std::set<cudaGraphNode_t> unique;
  std::vector<cudaGraphNode_t> waits_for;
  for (size_t i = added_.size(); i-- > 0;) {
    const uint64_t bit = uint64_t{1} << i % 64;
    if (follows[i / 64] & bit || !conflict(*added_[i].task, task)) continue;
    std::ranges::transform(added_[i].follows, follows, follows.begin(), std::bit_or());
    follows[i / 64] |= bit;
    std::ranges::copy_if(added_[i].last_nodes, std::back_inserter(waits_for),
                         [&](cudaGraphNode_t node) { return unique.insert(node).second; });
  }
  check(cudaStreamUpdateCaptureDependencies(stream_, waits_for.data(), nullptr, waits_for.size(),
                                            cudaStreamSetCaptureDependencies),
        "cudaStreamUpdateCaptureDependencies");
  task.kernel();
  cudaStreamCaptureStatus status{};
  const cudaGraphNode_t* last = nullptr;
  size_t count = 0;
  check(cudaStreamGetCaptureInfo(stream_, &status, nullptr, nullptr, &last, nullptr, &count),
        "cudaStreamGetCaptureInfo");
  added_.push_back({&task, std::move(follows), {last, last + count}});
}

Kernel Capture::finish() {
  cudaStream_t stream = std::exchange(stream_, nullptr);
  const auto graph = make_owned("cudaStreamEndCapture", cudaGraphDestroy, [&](cudaGraph_t* result) {
    return cudaStreamEndCapture(stream, result);
  });
  const auto instantiate = [&](cudaGraphExec_t* result) {
    return cudaGraphInstantiate(result, graph.get(), 0);
  };
  return
      [stream, executable = make_owned("cudaGraphInstantiate", cudaGraphExecDestroy, instantiate)] {
        check(cudaGraphLaunch(executable.get(), stream), "cudaGraphLaunch");
      };
}

}  // namespace solder::cuda
