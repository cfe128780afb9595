// From the arguments to the passes that run.
#include <algorithm>

#include "common.h"
#include "solder/ir/file.h"
#include "solder/passes/rule.h"

namespace solder::cli {

std::vector<Pass> own_passes(const Arguments& a) {
  std::vector<Pass> own;
  for (const std::string& name : a.plugin_passes) own.push_back(new_pass(name));
  for (const std::string& path : a.rules) {
    const std::string text = read_file(path);
    try {
      std::ranges::move(parse_rules(text), std::back_inserter(own));
    } catch (const Error& error) {
      fail("{}: {}", path, error.what());
    }
  }
  return own;
}

OptimizeOptions options_of(const Arguments& a) {
  return {.passes = a.chosen_passes(own_passes(a)),
          .conversions = a.conversions(),
          .skipped = a.skip,
          .target = target_named(a.target),
          .opset = a.opset,
          .device = nullptr,
          .seed = a.random_seed(),
          .rtol = a.rtol,
          .atol = a.atol};
}

}  // namespace solder::cli
