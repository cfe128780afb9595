#include "executables.h"

namespace solder::cuda {

Owned<cudaGraphExec_t> Executables::for_graph(cudaGraph_t graph) {
  constexpr size_t kMostSpares = 8;
  Owned<cudaGraphExec_t> executable = updated_spare(graph);
  if (!executable) {
    executable =
        make_owned("cudaGraphInstantiate", cudaGraphExecDestroy,
                   [&](cudaGraphExec_t* result) { return cudaGraphInstantiate(result, graph, 0); });
  }
  return {executable.get(), [executable, home = std::weak_ptr(spares_)](cudaGraphExec_t) {
            const std::shared_ptr<Spares> spares = home.lock();
            if (!spares) return;
            spares->push_front(executable);
            if (spares->size() > kMostSpares) spares->pop_back();
          }};
}

Owned<cudaGraphExec_t> Executables::updated_spare(cudaGraph_t graph) {
  if (!spares_) return nullptr;
  for (auto spare = spares_->begin(); spare != spares_->end(); ++spare) {
    cudaGraphExecUpdateResultInfo outcome{};
    if (cudaGraphExecUpdate(spare->get(), graph, &outcome) == cudaSuccess) {
      Owned<cudaGraphExec_t> executable = std::move(*spare);
      spares_->erase(spare);
      return executable;
    }
  }
  return nullptr;
}

}  // namespace solder::cuda
