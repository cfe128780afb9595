#pragma once

#include "solder/runtime/overflow.h"
#include "solder/runtime/predictor.h"

namespace solder {

struct PredictorState {
  /// What clones share. None changes it.
  struct Model {
    Graph graph;
    TensorNames own_halves;
    std::string device;
    DeviceOptions device_options;
    ExecutorOptions executor_options;
    bool profiles;
  };

  struct Port {
    std::string name;
    Type declared;
    const Value* input = nullptr;  ///< Null for an output.
    std::optional<Ints> sizes;     ///< As reshaped.
    const void* data = nullptr;    ///< On the device. Null while it is unset.
    Memory own;
    size_t own_bytes = 0;
    Memory fallback;  ///< Its default, on the device.
  };

  explicit PredictorState(std::shared_ptr<const Model> shared);

  std::shared_ptr<const Model> model;
  std::shared_ptr<Device> device;
  OverflowCheck overflow;
  Executor executor;
  std::vector<Port> ports;

  std::vector<Predictor::Timing> timings;
};

}  // namespace solder
