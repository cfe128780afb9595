#pragma once

#include "onnxruntime.h"
#include "solder/runtime/optimize.h"

namespace solder {

/// The file that a graph was loaded from, if it is unchanged, and otherwise the graph as it would
/// be saved. Empty if it cannot be, as when one's own op has a kernel and no decomposition.
std::optional<ModelFile> file_of(const Graph& graph);

/// How `optimize` compares the original with what it has become.
class Appraisal {
 public:
  /// ONNX Runtime loads `source` while the passes run.
  Appraisal(Graph original, const OptimizeOptions& options,
            const std::optional<ModelFile>& source = {});

  const Graph& original() const { return original_; }
  const OptimizeOptions& options() const { return options_; }

  /// Makes `as_saved` the same as `in_memory`.
  void write_no_files() { writes_files_ = false; }

  Verdict of_file(const ModelFile& file, VerifyOptions how) const;
  Verdict as_saved(const Graph& changed, VerifyOptions how) const;
  /// By Solder alone, with no file.
  Verdict in_memory(const Graph& changed, VerifyOptions how) const;
  /// The original differs from its file when it is saved again. Whether loading it is to blame.
  bool is_misread(const VerifyOptions& how) const;

 private:
  Verdict judge(const Graph& changed, const std::optional<ModelFile>& file,
                VerifyOptions how) const;

  Graph original_;
  const OptimizeOptions& options_;
  std::unique_ptr<OnnxRuntime> source_;
  bool writes_files_ = true;
};

}  // namespace solder
