#pragma once

#include <filesystem>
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

/// One near miss, and its like in other layers.
struct NearMiss {
  std::string pass;
  Declined first;
  std::vector<std::string> other_nodes;
};
/// What the passes declined, each cause once: those that differ only in names are one.
std::vector<NearMiss> near_misses(const std::vector<PassReport>& reports);

/// A named change to a graph, which keeps what the graph computes.
struct Pass {
  static constexpr const char* kKind = "pass";

  std::string name;
  std::string summary;
  /// Passes that bring a graph into the form that this one looks for.
  std::vector<std::string> needs;
  std::function<void(Graph&, PassReport&)> run;
  /// Set by `with_options`.
  Attributes options;
  std::function<Pass(const Attributes&)> configure;
  /// After the last pass, those that have this run again, until none finds more to do.
  bool repeats = false;
  bool waits = false;  ///< It runs only after all that.
  /// If so, `run` gets the model's graph, and then each body of an If, a Loop or a Scan as a graph
  /// of its own. Local functions are inlined before it.
  bool enters_bodies = true;
};

/// A pass that takes the options in `defaults`, each with the type of its default. `make` gets all
/// of them.
Pass with_options(const Attributes& defaults, const std::function<Pass(const Attributes&)>& make);

/// The pass of that name in the default registry. Throws, listing what is valid, if there is no
/// such pass or option, or an option has another type.
Pass new_pass(std::string_view name, const Attributes& options = {});
/// Throws if the name is taken.
void register_pass(Pass pass);
/// In alphabetical order.
std::vector<std::string> pass_names();
/// What `solder optimize` runs. One's `own` passes come after the clean-up, and after what they
/// need.
std::vector<Pass> default_passes(const std::vector<Pass>& own = {});
/// The passes of those names, which may be one's `own`, or with none the default ones. Each option
/// is `PASS.NAME=VALUE`.
std::vector<Pass> choose_passes(const std::vector<std::string>& names,
                                const std::vector<std::string>& options,
                                const std::vector<Pass>& own = {});
/// Loads a shared library, which stays loaded, and calls its `solder_register` with the default
/// registry. Returns the names of the passes that it added, in order.
std::vector<std::string> load_plugin(const std::filesystem::path& library);

/// Runs passes in order, each after those that it needs.
class PassManager {
 public:
  explicit PassManager(std::vector<Pass> passes) : passes_(std::move(passes)) {}

  /// Leaves a pass out, even where another needs it. Throws if there is no such pass.
  PassManager& skip(const std::string& name);
  /// Either may be empty.
  struct Hooks {
    std::function<void(const Pass&)> before;
    std::function<void(const PassReport&)> after;
  };
  /// Verifies the graph after each pass, and throws naming the pass that broke it.
  std::vector<PassReport> apply(Graph& graph, const Hooks& hooks = {}) const;

 private:
  std::vector<Pass> passes_;
  std::vector<std::string> skipped_;
};

}  // namespace solder

/// What a plugin defines.
extern "C" __attribute__((visibility("default"))) void solder_register(solder::Registry& registry);
