// How the commands tell of a verification.
#include "common.h"

namespace solder::cli {
namespace {

const char* name_of(Culprit::Stage stage) {
  return stage == Culprit::Stage::loader   ? "loader"
         : stage == Culprit::Stage::writer ? "writer"
                                           : "rewrite";
}

}  // namespace

void report_verdict(Console& console, const Verdict& verdict) {
  console.say("{}", verdict);
  if (verdict.kind == Verdict::Kind::unverified) {
    console["verification"] = {{"status", "unverified"}, {"reason", verdict.reason}};
    return;
  }
  const Difference& difference = verdict.difference;
  Json& entry = console["verification"] = {{"status", difference.agrees() ? "agree" : "differ"},
                                           {"judge", to_string(verdict.judge)},
                                           {"judge_name", verdict.judge_name},
                                           {"output", difference.output},
                                           {"largest_difference", difference.largest},
                                           {"allowed", difference.allowed},
                                           {"relative_l2", difference.relative_l2},
                                           {"relative_absolute", difference.relative_absolute},
                                           {"noise", difference.noise},
                                           {"trials", verdict.trials},
                                           {"summary", to_string(difference)}};
  if (!verdict.reason.empty()) entry["reason"] = verdict.reason;
}

void report_culprit(Console& console, const Culprit& culprit) {
  console["culprit"] = {{"stage", name_of(culprit.stage)},
                        {"step", to_string(culprit)},
                        {"pass", culprit.pass},
                        {"rule", culprit.rule},
                        {"nodes", culprit.nodes},
                        {"largest_difference", culprit.difference.largest},
                        {"summary", to_string(culprit.difference)}};
  console.say("the first wrong step is {}", culprit);
  if (!culprit.nodes.empty()) console.say("  at {}", join(culprit.nodes));
  console.say("  {}", culprit.difference);
}

}  // namespace solder::cli
