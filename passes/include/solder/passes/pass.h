#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "solder/ir/graph.h"

namespace solder {

/// A match that was left alone, and why.
struct Declined {
  std::string rule;
  std::string node;
  std::string reason;
};

struct PassReport {
  std::string pass;
  size_t rewrites = 0;
  double seconds = 0;
  std::vector<Declined> declined;
};

/// A named change to a graph, which keeps what the graph computes.
struct Pass {
  static constexpr const char* kKind = "pass";

  std::string name;
  std::string summary;
  /// Passes that bring a graph into the form that this one looks for.
  std::vector<std::string> needs;
  std::function<void(Graph&, PassReport&)> run;
};

/// The pass of that name in the default registry. Throws, listing the names, if there is none.
Pass new_pass(std::string_view name);
/// Throws if the name is taken.
void register_pass(Pass pass);
/// In alphabetical order.
std::vector<std::string> pass_names();
/// What `solder optimize` runs.
std::vector<Pass> default_passes();

/// Runs passes in order, each after those that it needs.
class PassManager {
 public:
  explicit PassManager(std::vector<Pass> passes) : passes_(std::move(passes)) {}

  /// Leaves a pass out, even where another needs it. Throws if there is no such pass.
  PassManager& skip(const std::string& name);
  /// Verifies the graph after each pass, and throws naming the pass that broke it.
  std::vector<PassReport> apply(Graph& graph) const;

 private:
  std::vector<Pass> passes_;
  std::vector<std::string> skipped_;
};

}  // namespace solder
