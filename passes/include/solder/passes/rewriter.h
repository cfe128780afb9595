#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "solder/ir/builder.h"

namespace solder {

/// A proposal: new values for old ones, or the reason why there are none.
struct Rewrite {
  /// The old value may be null, which means the first output of the root.
  std::vector<std::pair<Value*, Expr>> replacements;
  std::string reason;

  /// Declines with nothing to say: the pattern fits, but this is no near miss.
  Rewrite() = default;
  Rewrite(Expr root) : replacements{{nullptr, root}} {}  // NOLINT(google-explicit-constructor)
};

template <class... Args>
Rewrite decline(std::format_string<detail::Shown<Args>...> why, const Args&... args) {
  Rewrite rewrite;
  rewrite.reason = str(why, args...);
  return rewrite;
}

/// The rewrite driver. Replaces the `matched` nodes (the root first) with what `propose` builds,
/// and their grad ops with those of the replacement. It commits both or neither, and only if:
///  - nothing outside reads an inner value or an inner gradient, and no cycle arises;
///  - the replacement reads only the match's inputs, and gives the same types and shapes;
///  - it draws from the same random streams, once each;
///  - no node that it would replace is kept.
/// Returns nothing if it committed, else the reason, which may be empty. It announces the change
/// under the name `rule`.
std::optional<std::string> try_rewrite(Graph& graph, std::span<Node* const> matched,
                                       const std::function<Rewrite(Builder&)>& propose,
                                       std::string_view rule = {});

}  // namespace solder
