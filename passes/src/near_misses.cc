#include <algorithm>
#include <map>

#include "solder/passes/pass.h"

namespace solder {
namespace {

std::string without_names(std::string_view text) {
  std::string rest;
  bool is_quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    // A quote opens after a space, and an apostrophe does not.
    if (text[i] == '\'' && (is_quoted || i == 0 || text[i - 1] == ' ')) is_quoted = !is_quoted;
    if (!is_quoted) rest += text[i];
  }
  return rest;
}

}  // namespace

std::vector<NearMiss> near_misses(const std::vector<PassReport>& reports) {
  std::vector<NearMiss> misses;
  std::map<std::string, const std::string*> causes;  // With the rule that met each first.
  std::map<std::string, size_t> kinds;
  for (const PassReport& report : reports) {
    // If a pass runs again, that run has the last word.
    if (std::any_of(&report + 1, reports.data() + reports.size(),
                    [&](const PassReport& later) { return later.pass == report.pass; }))
      continue;
    for (const Declined& declined : report.declined) {
      const std::string kind = without_names(declined.reason);
      // What stops a large fusion also stops the smaller ones that are tried after it.
      const bool names_its_cause = kind != declined.reason;
      const std::string cause = declined.reason + (names_its_cause ? "" : declined.node);
      if (*causes.try_emplace(cause, &declined.rule).first->second != declined.rule) continue;
      const auto [known, is_new] = kinds.try_emplace(declined.rule + ' ' + kind, misses.size());
      if (is_new) {
        misses.push_back({report.pass, declined});
      } else {
        misses[known->second].other_nodes.push_back(declined.node);
      }
    }
  }
  return misses;
}

}  // namespace solder
