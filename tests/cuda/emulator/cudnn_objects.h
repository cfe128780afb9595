// What the stand-in for cuDNN remembers of the library's objects.
#pragma once

#include <cudnn_graph.h>

#include <map>
#include <memory>
#include <vector>

namespace solder::emulator {

struct Described {
  cudnnBackendDescriptorType_t kind;
  std::map<cudnnBackendAttributeName_t, std::vector<int64_t>> numbers;
  std::map<cudnnBackendAttributeName_t, std::vector<std::shared_ptr<Described>>> links;

  int64_t number(cudnnBackendAttributeName_t name) const { return numbers.at(name).at(0); }
  const Described& link(cudnnBackendAttributeName_t name) const { return *links.at(name).at(0); }
};

/// Computes an operation graph. `addresses` are by the tensors' ids.
void compute_graph(const Described& graph, const std::map<int64_t, void*>& addresses);

}  // namespace solder::emulator
