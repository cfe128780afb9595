#pragma once

#include "compare.h"
#include "runner.h"

namespace solder {

/// A verdict on one set of inputs.
struct Finding {
  Verdict verdict;
  /// They differ, by what may be rounding. No agreement on other inputs undoes that.
  bool is_in_doubt = false;
  bool needed_noise = false;
  bool are_inputs_unfit = false;  ///< The original fails on them.

  bool agrees() const { return verdict.kind == Verdict::Kind::agree; }
  bool differs() const { return verdict.kind == Verdict::Kind::differ; }
};

/// Compares what runners give for two graphs.
class Hearing {
 public:
  struct Sides {
    Runner& original;
    Runner& changed;
    bool is_onnxruntime = false;
    /// Another runner of the changed graph. It is set to null unless it is within the tolerance.
    Runner* witness = nullptr;
    /// Whether `original` may run again, to show its own rounding.
    bool is_repeatable = false;
  };

  Hearing(const Graph& original, const Graph& changed, const VerifyOptions& options);

  Finding hold(Sides& sides, const Tensors& inputs) const;
  const Tolerance& tolerance() const { return tolerance_; }
  /// As when a user's rule ends in another runtime's op.
  bool gains_an_undefined_op() const;

 private:
  Difference compare_step(int step, const Tensors& expected, const Tensors& actual,
                          const Noise& noise = {}) const;
  const std::string* find_drowned(const Tensors& expected, const Tensors& actual,
                                  const Noise& noise) const;
  std::string find_blindness(const Tensors& expected, const Tensors& actual) const;

  const Graph& original_;
  const Graph& changed_;
  const VerifyOptions& options_;
  Tolerance tolerance_;
  Roles roles_;
};

}  // namespace solder
