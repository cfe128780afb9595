#pragma once

#include "solder/runtime/executor.h"

namespace solder {

/// Gives inputs that are in a device's memory a steady, aligned place there, so that a recorded
/// step serves each batch of one shape.
class Staging {
 public:
  /// Copies of those that are inputs of `graph`, to lend to `executor` until the next call.
  Tensors stage(const Tensors& on_device, const Graph& graph, Executor& executor, Device& device) {
    Tensors staged;
    for (const Value* input : graph.inputs()) {
      const auto given = on_device.find(input->name());
      if (given == on_device.end()) continue;
      const Tensor& tensor = given->second;
      const size_t bytes = tensor.byte_size();
      Place& place = places_[input->name()];
      if (!place.memory || place.bytes < bytes) place = {executor.allocate(bytes), bytes};
      if (bytes > 0) device.copy(place.memory.get(), tensor.data(), bytes);
      staged[input->name()] = {tensor.dtype(), tensor.sizes(),
                               std::static_pointer_cast<char>(place.memory), bytes};
    }
    return staged;
  }

 private:
  struct Place {
    Memory memory;
    size_t bytes = 0;
  };
  std::map<std::string, Place> places_;
};

}  // namespace solder
