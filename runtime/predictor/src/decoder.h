#pragma once

#include "held.h"
#include "solder/passes/serving.h"

namespace solder {

/// By input.
using HeldInputs = std::map<std::string, Held, std::less<>>;

/// Runs a `GrowingStep`. Only its prologue is planned for each length, and that runs on the host.
class Decoder {
 public:
  /// `alarm` is that of an `OverflowCheck`. It shares the memory limit of `sibling`.
  Decoder(GrowingStep step, int64_t growth, std::string alarm, const Executor& sibling,
          std::shared_ptr<Device> device, const ExecutorOptions& options);

  bool grows(std::string_view input) const;
  /// Makes `main` ready to step. `lent` has each input that does not grow here.
  void prepare(Tensors lent, HeldInputs& held);
  Executor& main() { return main_; }
  /// These follow that step. The first throws if it may have overflowed.
  void check_for_overflow() const;
  void finish(HeldInputs& held) const;

 private:
  struct Input {
    std::string name;
    bool is_read;  // For more than its sizes.
  };
  struct Handed {
    std::string name;
    Memory memory;  // It stays in one place, so that `main` is not bound again.
    size_t bytes = 0;
  };

  static std::vector<Input> inputs_of(const Graph& graph);
  void run_prologue(const Tensors& all);
  Tensor hand_on(Handed& handed);

  std::vector<GrowingCache> caches_;
  int64_t growth_;
  std::string alarm_;
  std::shared_ptr<Device> device_;
  std::vector<Input> prologue_inputs_, main_inputs_;
  std::vector<Handed> handed_;
  Executor prologue_, main_;
};

}  // namespace solder
