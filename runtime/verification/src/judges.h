#pragma once

#include "bounds_guard.h"
#include "hearing.h"
#include "onnxruntime.h"

namespace solder {

/// Two models to compare. Each graph is what Solder reads in its file, if it has one.
struct Dispute {
  const Graph& original;
  const Graph& changed;
  OnnxRuntime* original_file = nullptr;  ///< As it runs. Several disputes may share it.
  std::optional<ModelFile> changed_file;
  /// Whether Solder wrote the second file from the first, and so must not have made it invalid.
  bool is_own_work = false;
};

/// ONNX Runtime judges the files wherever it can. Solder judges the graphs, and its word is the
/// verdict where ONNX Runtime has none. Either may find that they differ.
class Judges {
 public:
  Judges(const Dispute& dispute, std::shared_ptr<Device> device, const VerifyOptions& options);

  /// The verdict, if the second file is wrong whatever the inputs.
  const std::optional<Verdict>& defect() const { return defect_; }
  const Tolerance& tolerance() const { return hearing_.tolerance(); }
  Finding hear(const Tensors& inputs);
  /// Why ONNX Runtime did not judge, the first time that it did not.
  const std::string& excuse() const { return excuse_; }
  /// Whether it has loaded both files, but could run none of the inputs so far.
  bool awaits_fitting_inputs() const {
    return outside_changed_ && !draws_masks_ && !has_outside_opinion_;
  }

 private:
  void seat_onnxruntime();
  Finding hear_solder(Runner& original, Runner& changed, const Tensors& inputs) const;
  std::optional<Finding> hear_onnxruntime(const Tensors& inputs, bool& is_final);
  bool is_too_long_for_reference(const Tensors& inputs) const;
  std::optional<Finding> try_in_onnxruntime(const Tensors& inputs);

  const Dispute& dispute_;
  std::shared_ptr<Device> device_;
  const VerifyOptions& options_;
  Hearing hearing_;
  std::unique_ptr<Runner> own_original_, own_changed_;
  BoundsGuard guard_;
  OnnxRuntime* outside_original_;
  std::optional<OnnxRuntime> outside_changed_;  // Empty if ONNX Runtime does not judge.
  bool draws_masks_ = false, has_outside_opinion_ = false;
  std::optional<Verdict> defect_;
  std::string excuse_;
};

/// Starts to load it. Null if there is no file.
std::unique_ptr<OnnxRuntime> start_original(const std::optional<ModelFile>& file,
                                            const Graph& graph);

/// That a file is wrong as a whole.
Verdict defective(std::string how, Judge judge, std::string judge_name);

/// `verify`, once it is known what the files are.
Verdict settle(const Dispute& dispute, const std::shared_ptr<Device>& device,
               const VerifyOptions& options);

}  // namespace solder
