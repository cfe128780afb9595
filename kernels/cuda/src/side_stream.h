#pragma once

#include "solder/kernels/link.h"
#include "status.h"

namespace solder::cuda {

/// A second stream, whose work overlaps the main one's within a captured step.
class SideStream {
 public:
  explicit SideStream(cudaStream_t main);

  /// `work` starts after all that the main stream has been given so far.
  Link::Transfer beside(std::function<void(cudaStream_t)> work);
  /// Has the main stream wait for all of it, as it must before a capture ends.
  void join();
  /// After a capture has failed.
  void forget() { awaited_ = started_; }

 private:
  struct Work {
    Owned<cudaEvent_t> done;
    uint64_t number = 0;
  };

  void await(const Work& work);

  cudaStream_t main_;
  Owned<cudaStream_t> side_;
  Owned<cudaEvent_t> fork_;
  std::shared_ptr<Work> last_;
  uint64_t started_ = 0, awaited_ = 0;
};

}  // namespace solder::cuda
