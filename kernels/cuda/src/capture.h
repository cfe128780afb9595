#pragma once

#include "gpu.h"

namespace solder::cuda {

/// Makes a CUDA graph of the work that tasks queue. A task waits only for those that it conflicts
/// with, so a weight's cast or update runs beside the products of other layers.
class Capture {
 public:
  explicit Capture(cudaStream_t stream);
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture();

  /// `task` must outlive this.
  void add(const Task& task);
  /// Launches the graph.
  Kernel finish();

 private:
  struct Added {
    const Task* task;
    std::vector<uint64_t> follows;  // A bit for each task that is done before it starts.
    std::vector<cudaGraphNode_t> last_nodes;
  };

  cudaStream_t stream_;
  std::vector<Added> added_;
};

}  // namespace solder::cuda
