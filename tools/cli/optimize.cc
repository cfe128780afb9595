// solder optimize, solder verify.
#include "common.h"
#include "solder/ir/io.h"

namespace solder::cli {
namespace {

void report_passes(Console& console, const std::vector<PassReport>& reports) {
  Json& list = console["passes"] = Json::array();
  for (const PassReport& report : reports) {
    Json declined = Json::array();
    for (const auto& [rule, node, reason] : report.declined)
      declined.push_back({{"rule", rule}, {"node", node}, {"reason", reason}});
    list.push_back({{"name", report.pass},
                    {"rewrites", report.rewrites},
                    {"ms", 1e3 * report.seconds},
                    {"declined", declined}});
    if (report.rewrites == 0 && declined.empty()) continue;
    console.say("  {:<28}{:>6}{:>9.1f} ms", report.pass, report.rewrites, 1e3 * report.seconds);
    if (declined.empty()) continue;
    const Declined& first = report.declined.front();
    console.say("    left {}: {}{}", first.node, first.reason,
                declined.size() > 1 ? str(" (and {} more)", declined.size() - 1) : "");
  }
}

void report_fusions(Console& console, const std::map<std::string, size_t>& ops) {
  Json& fused = console["fused"] = Json::object();
  std::vector<std::string> parts;
  for (const auto& [op, count] : ops) {
    fused[op] = count;
    parts.push_back(str("{} {}", count, op));
  }
  console.say("fused: {}", parts.empty() ? "nothing" : join(parts));
}

void report_verdict(Console& console, const Verdict& verdict) {
  if (verdict.kind == Verdict::Kind::unverified) {
    console["verification"] = {{"status", "unverified"}, {"reason", verdict.reason}};
    console.say("unverified: {}", verdict.reason);
    return;
  }
  const Difference& difference = verdict.difference;
  console["verification"] = {{"status", difference.agrees() ? "agree" : "differ"},
                             {"output", difference.output},
                             {"largest_difference", difference.largest},
                             {"allowed", difference.allowed},
                             {"relative_l2", difference.relative_l2},
                             {"relative_absolute", difference.relative_absolute}};
  console.say("{}: {}", difference.agrees() ? "verified" : "the results differ", difference);
}

}  // namespace

Exit optimize_command(const Arguments& arguments) {
  Console console(arguments);
  OptimizeOptions options = options_of(arguments);
  if (!arguments.no_verify) options.device = device_of(arguments);
  const InputSizes sizes = sizes_of(arguments);
  Graph graph = load_model(arguments.model);
  if (!sizes.empty()) pin_shapes(graph, sizes);
  const size_t nodes_before = graph.node_count();
  const auto [reports, fused, verdict] = optimize(graph, options);

  console.say("  {:<26}{:>8}{:>12}", "pass", "rewrites", "time");
  report_passes(console, reports);
  report_fusions(console, fused);
  console["nodes_before"] = nodes_before;
  console["nodes_after"] = graph.node_count();
  console.say("nodes: {} -> {}", nodes_before, graph.node_count());
  report_verdict(console, verdict);
  if (verdict.kind == Verdict::Kind::differ) {
    console.say("nothing was written{}",
                arguments.precision == "fp32" ? "" : "; --rtol allows a larger loss of precision");
    return console.finish(Exit::differ);
  }
  save_model(graph, arguments.output);
  console.say("wrote {}", arguments.output);
  return console.finish();
}

Exit verify_command(const Arguments& arguments) {
  Console console(arguments);
  const Graph a = load_model(arguments.model);
  const Graph b = load_model(arguments.other_model);
  VerifyOptions options{data_of(arguments, a), sizes_of(arguments), arguments.seed,
                        arguments.steps};
  options.tolerance = Tolerance::of(a, b, arguments.rtol, arguments.atol);
  for (const Node* node : b.nodes()) {
    if (!node->def()) fail("cannot verify {}: {} is not supported", arguments.other_model, *node);
  }
  const Verdict verdict = verify(a, b, device_of(arguments), options);
  if (verdict.kind == Verdict::Kind::unverified)
    fail("cannot verify against {}: {}", arguments.model, verdict.reason);
  report_verdict(console, verdict);
  return console.finish(verdict.kind == Verdict::Kind::agree ? Exit::done : Exit::differ);
}

}  // namespace solder::cli
