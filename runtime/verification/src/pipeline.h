#pragma once

#include "solder/runtime/optimize.h"

namespace solder {

/// The stages of `optimize`, as a series of steps that is the same each time: each announced
/// rewrite is one, and so is the end of each pass.
class Pipeline {
 public:
  struct Step {
    const std::string& pass;
    const Change* change;  ///< Null at the end of the pass.
  };

  /// `on_step` may be empty. If it throws what is no `Error`, the graph stays as at that step.
  Pipeline(Graph& graph, const OptimizeOptions& options, std::function<void(const Step&)> on_step);
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  ~Pipeline();

  std::vector<PassReport> fuse() { return apply(options_.passes); }
  std::vector<PassReport> convert() { return apply(options_.conversions); }
  void retarget();
  /// The three in turn.
  void run();

 private:
  std::vector<PassReport> apply(const std::vector<Pass>& passes);
  void begin(const std::string& pass);
  void step(const Change* change) const;

  Graph& graph_;
  const OptimizeOptions& options_;
  std::function<void(const Step&)> on_step_;
  std::string pass_;
};

}  // namespace solder
