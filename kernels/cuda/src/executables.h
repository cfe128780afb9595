#pragma once

#include <list>

#include "status.h"

namespace solder::cuda {

/// Makes captured graphs ready to launch. One that is no longer needed is kept for a while, since
/// updating it for other sizes or addresses costs much less than building another.
class Executables {
 public:
  Owned<cudaGraphExec_t> for_graph(cudaGraph_t graph);
  /// NCCL cannot end while a graph with its calls lives.
  void keep_none() { spares_ = nullptr; }

 private:
  using Spares = std::list<Owned<cudaGraphExec_t>>;  // The newest first.

  Owned<cudaGraphExec_t> updated_spare(cudaGraph_t graph);

  std::shared_ptr<Spares> spares_ = std::make_shared<Spares>();
};

}  // namespace solder::cuda
