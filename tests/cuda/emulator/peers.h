// How the emulated GPUs of several processes reach each other.
#pragma once

#include <memory>
#include <vector>

namespace solder::emulator {

/// Brings the bytes of each process to all, without blocking. Several need MPI to be running.
class Gathering {
 public:
  Gathering(const void* own, size_t bytes, int processes);

  bool is_done();
  const char* part(int rank) const { return all_.data() + rank * bytes_; }

 private:
  struct Request;

  size_t bytes_;
  std::vector<char> all_;
  std::shared_ptr<Request> request_;
};

}  // namespace solder::emulator
