#pragma once

#include "carrier.h"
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
    bool is_fresh = false;         ///< It was set after the last run.
    Memory own;
    size_t own_bytes = 0;
    Memory fallback;         ///< Its default, on the device.
    std::string carried_to;  ///< The input of the pair that it is in, if it is in one.
  };

  explicit PredictorState(std::shared_ptr<const Model> shared);

  std::shared_ptr<const Model> model;
  std::shared_ptr<Device> device;
  Carrier carrier;
  std::vector<Port> ports;
  /// What `Handle::in_place` has given since the last run, and the next may overwrite.
  std::vector<std::span<const char>> shown;

  std::vector<Predictor::Timing> timings;
};

}  // namespace solder
