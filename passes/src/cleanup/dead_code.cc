#include "builtin.h"

namespace solder::passes {

Pass dead_code() {
  return {"dead_code",
          "Remove nodes and constants that no output depends on",
          {},
          [](Graph& graph, PassReport& report) { report.rewrites = remove_dead_code(graph); }};
}

}  // namespace solder::passes
