#pragma once

#include "judges.h"

namespace solder {

/// Where a comparison, a Floor or a quantizer reads a value, its last bit may decide all that
/// follows. So both graphs are cut at each such value that they share by name: it becomes an
/// output, and its readers get the original's result as an input.
class Pieces {
 public:
  /// Null if there is nowhere to cut.
  static std::unique_ptr<Pieces> of(const Dispute& whole, const std::shared_ptr<Device>& device,
                                    const VerifyOptions& options);

  Pieces(const Dispute& whole, std::vector<std::string> cuts, const std::shared_ptr<Device>& device,
         const VerifyOptions& options);

  /// Empty unless they agree. A name may have come to mean another value, so nothing else counts.
  std::optional<Finding> agreement_on(const Tensors& inputs);

 private:
  std::vector<std::string> cuts_;
  uint64_t seed_;
  std::unique_ptr<Runner> source_;  // Of the values at the cuts.
  ModelFile original_file_, changed_file_;
  Graph original_, changed_;
  std::unique_ptr<Runner> arrivals_;  // What the changed graph brings to the cuts.
  std::unique_ptr<OnnxRuntime> outside_original_;
  Dispute dispute_;
  Judges judges_;
};

}  // namespace solder
