#pragma once

#include <list>

#include "decoder.h"
#include "growth.h"
#include "solder/runtime/overflow.h"

namespace solder {

/// Takes a predictor's runs, and carries outputs from one to the next. Once two runs show how the
/// sizes grow, a `Decoder` takes all that fit that.
class Carrier {
 public:
  /// `graph` must outlive it. `own_halves` is as for an `OverflowCheck`.
  Carrier(const Graph& graph, const TensorNames& own_halves, std::shared_ptr<Device> device,
          ExecutorOptions options);

  void carry(const std::vector<CarriedPair>& pairs);
  /// Null if nothing has been carried to that input.
  const Held* held(std::string_view input) const;
  /// Without its room.
  Tensor dense(const Held& held) { return held.dense(general_, *device_); }

  /// `lent` has each input but those that are to take what is carried. `step` steps an executor.
  void run(const Tensors& lent, const std::function<void(Executor&)>& step);
  /// The one that took the last run.
  Executor& executor() { return *last_; }

 private:
  struct Series {
    Growth growth;
    std::unique_ptr<Decoder> decoder;  // Null if the caches cannot grow in place.
  };

  Series* series_for(const RunSizes& sizes);
  std::unique_ptr<Decoder> new_decoder(const Growth& growth);
  /// `held` is for the carried inputs, and gets their next values. With no decoder, all are copied.
  void run_with(Decoder* decoder, Tensors lent, HeldInputs& held,
                const std::function<void(Executor&)>& step);

  const Graph& graph_;
  std::shared_ptr<Device> device_;
  ExecutorOptions options_;
  OverflowCheck overflow_;
  Executor general_;
  Executor* last_ = &general_;
  std::vector<CarriedPair> pairs_;
  HeldInputs held_;
  RunSizes last_sizes_;
  std::list<Series> series_;  // The last used first.
};

}  // namespace solder
